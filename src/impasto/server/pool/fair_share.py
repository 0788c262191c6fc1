"""The policy by which API keys share one model's queue: how many places each may take, and whose job goes next."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Mapping

from impasto.server.keys import Caller

_PLACES_PER_FREE_PLACE = 4  # so a key that is alone can fill four fifths of the queue


class FairShare:
    """Weighted fair queueing among the owners of jobs. An owner saves up nothing while it has no job waiting."""

    def __init__(self, caller_named: Callable[[str], Caller]) -> None:
        self.caller_named = caller_named
        self._places: Counter[str] = Counter()
        self._lead: dict[str, float] = {}  # work done, divided by weight, beyond that of the least served waiting owner

    def has_place(self, owner: str, free: int) -> bool:
        """Return whether an owner may have one more job, when the queue has `free` places.

        Its limit is a multiple of the free places, so it falls as others fill the queue, and the places of finished
        jobs pass to the owners that have few. The last place is kept for an owner that has none.
        """
        if not self._places[owner]:
            return free > 0
        share = self._weight(owner) / max(map(self._weight, self._places))
        return self._places[owner] < _PLACES_PER_FREE_PLACE * (free - 1) * share

    def places_of(self, owner: str) -> int:
        return self._places[owner]

    def count_places(self, owner: str, change: int) -> None:
        self._places[owner] += change
        if not self._places[owner]:
            del self._places[owner]

    def charge(self, work: Mapping[str, float], waiting: Collection[str]) -> None:
        """Record the work done for some owners, while the `waiting` owners had jobs that no replica had taken."""
        for owner, amount in work.items():
            self._lead[owner] = self._lead.get(owner, 0) + amount / self._weight(owner)
        least = min((self._lead.get(each, 0) for each in waiting), default=math.inf)
        self._lead = {each: lead - least for each, lead in self._lead.items() if lead > least}

    def least_served(self, waiting: Collection[str]) -> set[str]:
        """Return those of the waiting owners whose turn it is."""
        least = min((self._lead.get(owner, 0) for owner in waiting), default=0)
        return {owner for owner in waiting if self._lead.get(owner, 0) == least}

    def _weight(self, owner: str) -> float:
        return self.caller_named(owner).weight

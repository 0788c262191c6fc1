"""A choice of the speed mode that rests on a check, and not on timings."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Decision:
    """What was chosen for one part of a model, and why."""

    label: str
    chosen: str
    reason: str
    is_cached: bool = False  # checked by an earlier start

    def __str__(self) -> str:
        return f"{self.label}: {self.chosen} ({self.reason}{'; cached' if self.is_cached else ''})"

    def report(self) -> dict[str, object]:
        """Return this decision's entry in `Engine.stats()["speed"]`, which has an autotuning result's keys too."""
        untimed = {"ms": {}, "failed": {}, "cached": self.is_cached}
        return {"what": self.label, "chosen": self.chosen, **untimed, "reason": self.reason}

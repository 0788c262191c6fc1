"""What a tuning may spend. Every cost is in full runs."""

import time

DEFAULT_RUNS = 60.0


class Budget:
    """A number of full runs. Results from the disk count too, so that a tuning that resumes makes the same choices."""

    def __init__(self, runs: float, run_seconds: float = 0.0) -> None:
        self.total = runs
        self.run_seconds = run_seconds
        self.spent = 0.0
        self.reserved = 0.0  # for what follows the search

    @property
    def left(self) -> float:
        return self.total - self.spent - self.reserved

    def extend(self, runs: float) -> None:
        """Allow for work beyond the search, which the test of a coverage needs."""
        self.total += runs


class TimeBudget(Budget):
    """The time until a deadline, as the full runs that would fit in it. Results from the disk cost nothing."""

    def __init__(self, deadline: float, run_seconds: float) -> None:
        super().__init__((deadline - time.monotonic()) / run_seconds, run_seconds)
        self._deadline = deadline

    @property
    def left(self) -> float:
        return (self._deadline - time.monotonic()) / self.run_seconds - self.reserved

    def extend(self, runs: float) -> None:
        """A deadline does not move."""

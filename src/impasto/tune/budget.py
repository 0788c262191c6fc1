"""What a tuning may spend. Every cost is in full runs."""

import time

DEFAULT_RUNS = 60.0


class Budget:
    """A number of full runs. Results from the disk count too, so that a tuning that resumes makes the same choices."""

    def __init__(self, runs: float) -> None:
        self.total = runs
        self.scoring = 0.0  # the cost of comparing one output with its full run's
        self.spent = 0.0
        self.reserved = 0.0  # for what follows the search

    @property
    def left(self) -> float:
        return self.total - self.spent - self.reserved


class TimeBudget(Budget):
    """The time until a deadline, as the full runs that would fit in it. Results from the disk cost nothing."""

    def __init__(self, deadline: float, run_seconds: float, scoring_seconds: float) -> None:
        super().__init__((deadline - time.monotonic()) / run_seconds)
        self.scoring = scoring_seconds / run_seconds
        self._deadline, self._run_seconds = deadline, run_seconds

    @property
    def left(self) -> float:
        return (self._deadline - time.monotonic()) / self._run_seconds - self.reserved

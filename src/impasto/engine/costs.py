"""Ties estimates to jobs: the budget hears what each will need, and the estimator what it took."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from impasto.engine.job_state import JobState, ParallelWork
from impasto.engine.memory_budget import MemoryBudget
from impasto.models.cost.estimator import Estimator
from impasto.models.sampling.resolve import ResolvedRequest
from impasto.result import Result

_MakeWork = Callable[[JobState[Result]], ParallelWork[Result]]


@dataclass(frozen=True)
class Costs:
    """What an engine knows of its requests' costs, and of the memory that they may use."""

    estimator: Estimator
    budget: MemoryBudget

    def accounted(self, make_work: _MakeWork, call: ResolvedRequest) -> _MakeWork:
        """Wrap what makes a generation's work."""

        def make(job: JobState[Result]) -> ParallelWork[Result]:
            work, dimensions = make_work(job), self.estimator.dimensions_of(call)
            self.budget.expect(job, self.estimator.cost(dimensions, call), dimensions.outputs)

            def gather(outputs: list[Any]) -> Result:
                result = work.gather(outputs)
                self.estimator.learn(call, result)
                self.budget.finish(job, result)
                return result

            return replace(work, gather=gather)

        return make

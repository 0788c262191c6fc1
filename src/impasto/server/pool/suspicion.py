"""What the deaths of workers say about a job: whether it is a suspect, must run alone, or has been proved at fault."""

from collections.abc import Sequence

import msgspec

# A job gets strikes when its worker dies while running nothing else. It fails at the third crash, or the fifth kill.
_MAX_STRIKES, _CRASH_STRIKES, _KILL_STRIKES = 5, 2, 1
_MAX_SHARED_DEATHS = 3  # these prove nothing, so after them the job gets a worker to itself
_FIRST_SECONDS_ALONE = 10
# A worker can die before its word that a job has started is out, so a job that is present too often is suspected too.
_MAX_UNSEEN_DEATHS = 10
_CLEARING_PROGRESS = 0.02  # the part of a job that clears it, which thus happens 50 times at most


class Suspicion(msgspec.Struct, kw_only=True):
    """The deaths that a job has met since it last got further. Its encoded field names are stored."""

    in_worker: bool = False  # if true at start-up, the whole server died while a worker had the job
    running: bool = False  # the worker was working on it, and did not just hold it in a queue
    deaths: int = 0  # workers that died while it was running
    shared_deaths: int = 0  # those of them that were also running something else
    unseen_deaths: int = 0  # workers that died while it waited in them
    strikes: int = msgspec.field(default=0, name="blame")  # weighted count of the deaths at which it ran alone
    furthest: float = 0.0  # the largest fraction of the job that an attempt has reported

    @property
    def is_at_fault(self) -> bool:
        return self.strikes >= _MAX_STRIKES

    @property
    def seconds_alone(self) -> float:
        """How long the next attempt has its worker to itself. That holds up other jobs, so it grows only as needed."""
        excess = self.shared_deaths - _MAX_SHARED_DEATHS
        return _FIRST_SECONDS_ALONE * 4.0**excess if excess >= 0 else 0

    def count_death(self, alone: bool, crashed: bool) -> None:
        """Count the death of the worker that had the job. `alone` says that no other job can have caused it."""
        if self.running or (alone and crashed) or self.unseen_deaths >= _MAX_UNSEEN_DEATHS:
            self.deaths += 1
            self.shared_deaths += not alone
            self.strikes += alone * (_CRASH_STRIKES if crashed else _KILL_STRIKES)
        else:
            self.unseen_deaths += 1
        self.leave_worker()

    def leave_worker(self) -> None:
        self.in_worker = self.running = False

    def advance(self, fraction: float) -> bool:
        """Forget the deaths, and return True, if the job has got past the point at which they came."""
        if fraction < self.furthest + _CLEARING_PROGRESS:
            return False
        self.furthest = fraction
        self.deaths = self.shared_deaths = self.unseen_deaths = self.strikes = 0
        return True


def count_server_death(jobs: Sequence[Suspicion]) -> None:
    """Count a death of the whole server against the jobs that its workers had, as an OOM kill takes a whole container.

    A job gets a strike only if it is the sole candidate. Other workers are often busy too, so the jobs that have
    already been isolated after repeated deaths are the candidates, if any of them was running.
    """
    running = [job for job in jobs if job.running]
    candidates = [job for job in running if job.seconds_alone] or running or jobs
    for job in jobs:
        job.count_death(alone=len(candidates) == 1 and job is candidates[0], crashed=False)

"""The objects that all routes share."""

import time
from dataclasses import dataclass, field

from starlette.requests import Request

from impasto.server.errors import ApiError, unavailable
from impasto.server.jobs.manager import JobManager
from impasto.server.jobs.store import AsyncJobStore
from impasto.server.options import ServeOptions
from impasto.server.pool.metrics import Metrics
from impasto.server.pool.replica_pool import ReplicaPool
from impasto.server.protocol import Data
from impasto.server.voices import VoiceStore


@dataclass
class Context:
    """The server's long-lived parts, which a route gets with `context(request)`."""

    model: str
    options: ServeOptions
    pool: ReplicaPool
    storage: AsyncJobStore
    jobs: JobManager
    metrics: Metrics
    voices: VoiceStore
    started_at: int = field(default_factory=lambda: int(time.time()))
    chosen_loras: list[Data] | None = None  # set by /v1/set_lora, in place of the command line's

    @property
    def description(self) -> Data:
        if self.pool.description is None:
            raise unavailable(self.pool.state)
        return self.pool.description

    @property
    def default_loras(self) -> list[Data]:
        if self.chosen_loras is not None:
            return self.chosen_loras
        return [lora for lora in self.description.get("loras", []) if lora["scale"]]

    @property
    def model_names(self) -> list[str]:
        """The model's id, then its aliases."""
        return list(dict.fromkeys([self.model, *self.options.model_alias]))

    def check_model(self, name: str) -> None:
        if name not in self.model_names:
            remedy = f"ask for {self.model}, or start the server with that name as a --model-alias"
            raise ApiError(404, "model_not_found", f"model: is not served here; {remedy}", "model")


def context(request: Request) -> Context:
    found: Context = request.app.state.context
    return found

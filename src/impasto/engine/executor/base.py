"""The Executor interface, which EngineCore uses to run denoiser calls."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from impasto.engine.batching.builder import BatchBuilder
from impasto.engine.pipeline.denoiser_call import DenoiserCall
from impasto.errors import ImpastoError
from impasto.models.devices import release_memory
from impasto.models.memory.offload import Sleep
from impasto.models.model import Model


@dataclass(frozen=True)
class CallResult:
    """The output of one denoiser call, or the error that it raised."""

    output: object = None
    error: Exception | None = None


class Executor(ABC):
    """Holds the loaded model, and runs batches of denoiser calls on it. Use it on the engine thread, unless noted."""

    def __init__(self, batch_builder: BatchBuilder) -> None:
        self.batch_builder = batch_builder  # chooses the batches that this executor is given
        self.model: Model | None = None  # None before `load` and after `close`
        self.batch_sizes: Counter[int] = Counter()  # how many forward passes there were of each size
        self.pauses = 0  # steps that ended without a denoiser call; see DenoiserCall.is_pause
        self._sleep: Sleep | None = None

    @abstractmethod
    def load(self) -> Model:
        """Load the weights, and set `model`."""

    @abstractmethod
    def execute(self, batch: Sequence[DenoiserCall], timed: bool) -> list[CallResult]:
        """Run a batch. If `timed`, wait for the device, and set each call's `seconds`."""

    def sleep(self) -> None:
        """Move the weights to host memory."""
        assert self.model is not None
        self._sleep = self.model.sleep()

    def wake_up(self) -> None:
        assert self._sleep is not None
        self._sleep.wake()
        self._sleep = None

    def release_memory(self) -> None:
        """Return the memory that the allocator has cached, on each device."""
        assert self.model is not None
        release_memory(self.model.device)

    def on_failure(self, callback: Callable[[ImpastoError], None]) -> None:  # noqa: B027 (a local one never fails so)
        """Call `callback`, on another thread, if the executor breaks for good. The last one added is called first."""

    def close(self) -> None:
        """Let go of the weights, and stop any other processes. Any thread may call this."""
        if (model := self.model) and model.compiler:
            model.compiler.close()
        self.model = self._sleep = None

"""The worker's service for the diffusion graph."""

from impasto.engine.processor import RequestProcessor
from impasto.errors import RequestError
from impasto.graph.builtin.diffusion.client import SplitEngine
from impasto.models.devices import choose_device
from impasto.server.protocol import Data, Emit, JobSpec, MemoryUse
from impasto.server.worker.diffusion.service import DiffusionService
from impasto.server.worker.graph.memory import measure_graph
from impasto.server.worker.graph.service import GraphHost


def default_gpu(processor: RequestProcessor) -> int | None:
    """Return the GPU of the stages that are given none, or None if they run on the CPU."""
    device = choose_device(processor.checkpoint.options.device)
    return device.index if device.type == "cuda" else None


class SplitService(GraphHost, DiffusionService[SplitEngine]):
    """Serves a diffusion model that is split into stages, with the same routes as an engine."""

    def _start(self, processor: RequestProcessor, settings: Data) -> SplitEngine:
        self._load(settings)
        return SplitEngine(processor, self._graph)

    def describe(self) -> Data:
        return super().describe() | self._card()

    def stats(self) -> Data:
        return self._engine.stats() | super().stats()

    def memory_use(self) -> MemoryUse:
        return measure_graph(self._graph, default_gpu(self._engine.processor))

    def admit(self, spec: JobSpec) -> Data:
        _refuse_previews(spec)
        return super().admit(spec)

    def submit(self, id: str, spec: JobSpec, emit: Emit) -> None:
        _refuse_previews(spec)
        super().submit(id, spec, emit)

    def _exit_if_broken(self) -> None:
        """Do nothing, since only the stage processes use the device."""


def _refuse_previews(spec: JobSpec) -> None:
    if spec.previews:
        raise RequestError("a model that is split into stages gives no previews; drop it", "partial_images")

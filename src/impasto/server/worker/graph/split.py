"""The diffusion graph, served as an engine is."""

from impasto.engine.processor import RequestProcessor
from impasto.errors import RequestError
from impasto.graph.builtin.diffusion.client import SplitEngine
from impasto.server.protocol import Data, Emit, JobSpec
from impasto.server.worker.diffusion.service import DiffusionService
from impasto.server.worker.graph.host import GraphHost


class SplitService(GraphHost, DiffusionService[SplitEngine]):
    def _start(self, processor: RequestProcessor, settings: Data) -> SplitEngine:
        self._load(settings)
        return SplitEngine(processor, self._graph)

    def describe(self) -> Data:
        return super().describe() | self._card()

    def stats(self) -> Data:
        return self._engine.stats() | super().stats()

    def admit(self, order: JobSpec) -> Data:
        _refuse_previews(order)
        return super().admit(order)

    def submit(self, id: str, order: JobSpec, emit: Emit) -> None:
        _refuse_previews(order)
        super().submit(id, order, emit)

    def _exit_if_broken(self) -> None:
        """This process does not use the device."""


def _refuse_previews(order: JobSpec) -> None:
    if order.previews:
        raise RequestError("a model that is split into stages gives no previews; drop it", "partial_images")

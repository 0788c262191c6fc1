"""An adapter that lets code written for an `Engine`, such as the server, drive the diffusion graph."""

from collections.abc import Callable
from typing import Any, Self

from impasto.engine.job import Listener, Progress
from impasto.engine.processor import RequestProcessor
from impasto.engine.warmup import Warmup
from impasto.errors import RequestError
from impasto.graph.builtin.diffusion.stages import request_to_payload, result_from_payload
from impasto.graph.graph import Graph
from impasto.graph.handle import Chunk, Handle
from impasto.models.sampling.resolve import ResolvedRequest
from impasto.request import Request
from impasto.result import Result


class SplitJob:
    """A request in the diffusion graph, with the methods of `Job` that the server uses."""

    def __init__(self, handle: Handle, request: Request) -> None:
        self._handle = handle
        self._request = request

    def cancel(self) -> bool:
        return self._handle.cancel()

    def add_done_callback(self, callback: Callable[[Self], object]) -> None:
        self._handle.add_done_callback(lambda _: callback(self))

    def result(self) -> Result:
        return result_from_payload(self._handle.result(), self._request)


class SplitEngine:
    """The diffusion graph behind an engine's interface. `processor` must have the stages' model and options."""

    def __init__(self, processor: RequestProcessor, graph: Graph) -> None:
        self.processor = processor
        self.graph = graph
        warmup = Warmup(processor)
        warmup.run(lambda request: self.submit_call(request).result())
        self.needed_inputs = warmup.needs

    def submit_call(
        self, call: ResolvedRequest, priority: int = 0, previews: int = 0, listener: Listener | None = None
    ) -> SplitJob:
        if previews:
            raise RequestError("a model that is split into stages gives no previews; drop it", "previews")

        def on_chunk(chunk: Chunk) -> None:
            if listener:
                listener(Progress(**chunk.data))

        payload = request_to_payload(call) | {"priority": priority}
        return SplitJob(self.graph.submit(payload, listener=on_chunk), call.request)

    def stats(self) -> dict[str, Any]:
        """Return what `Engine.stats` would, from the stages that are up."""
        own = {name: stage.get("own", {}) for name, stage in self.graph.stats().items()}
        return {"batch_sizes": {}, **own["denoise"], "embedding_cache": own["encode"].get("embedding_cache")}

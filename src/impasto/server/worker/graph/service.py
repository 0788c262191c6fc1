"""The worker's service for a stage graph."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import msgspec

from impasto.errors import ImpastoError, RequestError
from impasto.graph.coordinator.process import NoRoomError, StageDiedError
from impasto.graph.graph import Graph
from impasto.graph.handle import DeadlineError, Handle
from impasto.media.audio import read_audio
from impasto.media.write import encode_audio
from impasto.server.errors import ApiError, cannot_sleep, explain, without_paths
from impasto.server.logs import log
from impasto.server.options import Limits
from impasto.server.protocol import (
    Completed,
    Data,
    Emit,
    JobSpec,
    MemoryUse,
    Outcome,
    Output,
    StageDiedMsg,
    StagesMsg,
    Survey,
)
from impasto.server.worker.graph.memory import measure_graph, survey_graph
from impasto.server.worker.graph.payloads import ConversationEncoder, JsonEncoder, payload_of

_ENCODERS = 4  # threads, so that a short reply does not wait for a long one


def survey(replicas: list[Data]) -> Survey:
    return survey_graph(replicas)


class GraphHost:
    """The base of every service that runs a graph. It loads the graph and reports on its stages."""

    _graph: Graph

    def _load(self, settings: Data) -> None:
        if settings["limits"].get("max_call_seconds"):
            raise RequestError("the cost of a graph's requests is not estimated; drop it", "max_call_seconds")
        self._graph = Graph.load(settings["graph"], **settings["overrides"])

    def watch(self, send: Callable[[StagesMsg | StageDiedMsg], None]) -> None:
        def on_change(down: list[str], error: ImpastoError | None) -> None:
            if isinstance(error, StageDiedError):
                send(StageDiedMsg(down, error.stages, error.status))
            elif isinstance(error, NoRoomError):
                send(StagesMsg(down, stranded=True))
            elif error:
                threading.Thread(target=self._exit, args=(error,)).start()
            else:
                send(StagesMsg(down))

        self._graph.watch(on_change)

    def stats(self) -> Data:
        return {"stages": self._graph.stats()}

    def sleep(self) -> None:
        raise cannot_sleep()

    def wake(self) -> None:
        """Do nothing, since a graph never sleeps."""

    def memory_use(self) -> MemoryUse:
        return measure_graph(self._graph)

    def set_share(self, working: int, device_bytes: int) -> None:
        """Do nothing, since only a stage's own memory fraction limits it."""

    def release_memory(self) -> None:
        """Do nothing, since a graph's share never shrinks."""

    def _card(self) -> Data:
        return {"stages": list(self._graph.plan.stages)}

    def _exit(self, error: ImpastoError) -> None:
        """End this worker, so that the supervisor starts the whole graph again, with no limit on its attempts."""
        try:
            log.error("A stage cannot be restarted: %s", error)
            self._graph.close()
        finally:
            os._exit(1)


class GraphService(GraphHost):
    """Serves a graph that follows the conversation contract, or one that takes plain JSON."""

    def __init__(self, settings: Data) -> None:
        self._limits = Limits.parse(settings["limits"])
        log.info("Loading %s, which downloads any models that it lacks", settings["name"])
        self._load(settings)
        self._pool = ThreadPoolExecutor(_ENCODERS, "impasto-encode")
        self._handles: dict[str, Handle] = {}

    def describe(self) -> Data:
        declared = self._graph.config.capabilities
        sets = {name: sorted(getattr(declared, name)) for name in ("tasks", "inputs", "outputs")}
        capabilities = declared.model_dump(mode="json") | sets
        return self._card() | {"concurrency": self._graph.concurrency, "capabilities": capabilities}

    def admit(self, spec: JobSpec) -> Data:
        """Decode an uploaded voice sample, which is the only input of a graph that is stored for later."""
        audio = read_audio(spec.values["audio_sample"], "audio_sample", spec.values["max_seconds"])
        return {"sample": encode_audio(audio, "wav"), "duration": audio.samples.shape[1] / audio.rate}

    def submit(self, id: str, spec: JobSpec, emit: Emit) -> None:
        encoder: JsonEncoder | ConversationEncoder
        try:
            if spec.task == "graph":
                payload, encoder = spec.values["input"], JsonEncoder(spec, emit)
            else:
                payload = payload_of(spec, self._limits)
                encoder = ConversationEncoder(spec, emit, self._limits, payload.get("audio"))
            handle = self._graph.submit(payload, timeout=spec.values.get("timeout"), listener=encoder.on_chunk)
        except Exception as error:
            raise _explain(error, spec) from None
        self._handles[id] = handle
        handle.add_done_callback(lambda _: self._pool.submit(self._deliver, id, spec, encoder, emit))

    def cancel(self, id: str) -> None:
        if handle := self._handles.pop(id, None):
            handle.cancel()

    def _deliver(self, id: str, spec: JobSpec, encoder: JsonEncoder | ConversationEncoder, emit: Emit) -> None:
        if (handle := self._handles.pop(id, None)) is None:  # it was cancelled
            return
        try:
            output = Output("msgpack", msgspec.msgpack.encode(encoder.end(handle.result())), {})
            emit(Completed(Outcome([output], {})))
        except Exception as error:
            emit(_explain(error, spec).to_event())


def _explain(error: Exception, spec: JobSpec) -> ApiError:
    """Convert an error to the client's field names, and remove the server's paths."""
    if isinstance(error, DeadlineError):
        return ApiError(504, "timed_out", str(error), "timeout")
    if isinstance(error, RequestError):
        error = RequestError(error.reason, spec.names.get(error.field or "", error.field))
    explained = explain(error)
    if explained.code == "generation_failed":
        log.warning("%s", error)
        log.debug("It failed here", exc_info=error)
    return ApiError(explained.status, explained.code, without_paths(str(explained)), explained.param)

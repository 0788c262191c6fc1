"""A graph that holds a conversation, or takes plain data, as the worker's service."""

from concurrent.futures import ThreadPoolExecutor

import msgspec

from impasto.errors import RequestError
from impasto.graph.handle import DeadlineError, Handle
from impasto.media.audio import read_audio
from impasto.media.write import encode_audio
from impasto.server.errors import ApiError, explain, without_paths
from impasto.server.logs import log
from impasto.server.options import Limits
from impasto.server.protocol import Completed, Data, Emit, JobSpec, Outcome, Output
from impasto.server.worker.graph.answers import Answer, PlainAnswer, SpokenAnswer
from impasto.server.worker.graph.host import GraphHost
from impasto.server.worker.graph.payloads import payload_of

_ENCODERS = 4  # so that a short reply passes a long one


class GraphService(GraphHost):
    def __init__(self, settings: Data) -> None:
        self._limits = Limits.parse(settings["limits"])
        log.info("Loading %s, which downloads any models that it lacks", settings["name"])
        self._load(settings)
        self._pool = ThreadPoolExecutor(_ENCODERS, "impasto-encode")
        self._handles: dict[str, Handle] = {}

    def describe(self) -> Data:
        declared = self._graph.config.capabilities
        sets = {name: sorted(getattr(declared, name)) for name in ("tasks", "inputs", "outputs")}
        return self._card() | {"capabilities": declared.model_dump(mode="json") | sets}

    def admit(self, order: JobSpec) -> Data:
        """Only a voice's sample is kept for later, so only that comes here."""
        sound = read_audio(order.values["audio_sample"], "audio_sample", order.values["max_seconds"])
        return {"sample": encode_audio(sound, "wav"), "duration": sound.samples.shape[1] / sound.rate}

    def submit(self, id: str, order: JobSpec, emit: Emit) -> None:
        answer: Answer
        try:
            if order.task == "graph":
                payload, answer = order.values["input"], PlainAnswer(order, emit)
            else:
                payload, answer = payload_of(order, self._limits), SpokenAnswer(order, emit, self._limits)
            handle = self._graph.submit(payload, timeout=order.values.get("timeout"), listener=answer.hear)
        except Exception as error:
            raise _explain(error, order) from None
        self._handles[id] = handle
        handle.add_done_callback(lambda _: self._pool.submit(self._deliver, id, order, answer, emit))

    def cancel(self, id: str) -> None:
        if handle := self._handles.pop(id, None):
            handle.cancel()

    def _deliver(self, id: str, order: JobSpec, answer: Answer, emit: Emit) -> None:
        if (handle := self._handles.pop(id, None)) is None:  # cancelled, so nobody listens
            return
        try:
            output = Output("msgpack", msgspec.msgpack.encode(answer.end(handle.result())), {})
            emit(Completed(Outcome([output], {})))
        except Exception as error:
            emit(_explain(error, order).to_event())


def _explain(error: Exception, order: JobSpec) -> ApiError:
    """In the client's words, and without the server's paths."""
    if isinstance(error, DeadlineError):
        return ApiError(504, "timed_out", str(error), "timeout")
    if isinstance(error, RequestError):
        error = RequestError(error.reason, order.names.get(error.field or "", error.field))
    told = explain(error)
    if told.code == "generation_failed":
        log.warning("%s", error)
        log.debug("It failed here", exc_info=error)
    return ApiError(told.status, told.code, without_paths(str(told)), told.param)

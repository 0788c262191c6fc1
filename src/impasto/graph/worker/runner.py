"""The loop that runs one stage, and the sending of its chunks and output along its edges."""

import functools
import inspect
import sys
import threading
import time
from collections.abc import Callable, Generator, Mapping
from contextlib import closing
from typing import Any, Never, TypeVar, TypeVarTuple

import msgspec

from impasto.errors import GenerationError, one_line
from impasto.graph.api import Context
from impasto.graph.hooks import selected_stages
from impasto.graph.spec import CLIENT, COUNTERS, VRAM, StageSpec, StageStats
from impasto.graph.transport.codec import Packed, pack
from impasto.graph.transport.edge import PAYLOAD_FLOW, Ack, EdgeSender, Header, Kind
from impasto.graph.worker.factory import BuiltStage, StageCode
from impasto.graph.worker.inbox import EndedRequests, Inbox, StageRequest

T = TypeVar("T")
Args = TypeVarTuple("Args")
Report = Callable[[str, int, BaseException | None], None]  # takes a stage, a request's number, and its error if any


class Outbox:
    """Applies a stage's routing hooks and projections, and sends the results over its edges."""

    def __init__(self, spec: StageSpec, code: StageCode) -> None:
        self._spec, self._code = spec, code
        self.edges: Mapping[str, EdgeSender] = {}

    def chunk(self, request: StageRequest, value: object) -> None:
        packed = pack(value, "chunk")
        for target in self._spec.stream_to or [CLIENT]:
            self._send(target, "chunk", request, packed, flow=request.number)

    def flush(self, request: StageRequest) -> None:
        """Wait until the client has this stage's chunks, as the request's end could overtake them on another socket."""
        if not self._spec.stream_to:
            self._send(CLIENT, "end", request, flow=-request.number)
            self.edges[CLIENT].credits.drain(-request.number, request.cancelled)

    def output(self, request: StageRequest, value: object) -> None:
        spec, hooks = self._spec, self._code.hooks
        routed, finished = spec.targets, spec.stream_to
        if route := hooks.get("route_fn"):
            routed = selected_stages(route(request.request_id, value), spec.targets, "route_fn")
        if (done_to := hooks.get("stream_done_to_fn")) and (answer := done_to(request.request_id, value)) is not None:
            finished = selected_stages(answer, spec.stream_to, "stream_done_to_fn", may_be_empty=True)
        projections = self._code.projections
        whole = pack(value, "output") if any(target not in projections for target in routed) else None
        payloads = {
            target: pack(projections[target](value), f"the projection for {target}") if target in projections else whole
            for target in routed
        }
        # Skips go first, so that a receiver that was left out does not take the end of its stream for a success.
        for target in spec.targets:
            if target not in routed:
                self._send(target, "skip", request)
        for target in spec.stream_to:
            self._send(target, "end" if target in finished else "cut", request)
        for target, packed in payloads.items():
            self._send(target, "payload", request, packed, flow=PAYLOAD_FLOW)

    def skip(self, request: StageRequest) -> None:
        """Tell every stage downstream that this one has nothing for the request."""
        for target in self._spec.targets:
            self._send(target, "skip", request)
        for target in self._spec.stream_to:
            self._send(target, "cut" if request.streamed or request.cut else "unused", request)

    def wake(self) -> None:
        """Let a sender that waits for a credit see that its request was cancelled."""
        for edge in self.edges.values():
            edge.credits.wake()

    def _send(
        self, target: str, kind: Kind, request: StageRequest, packed: Packed | None = None, flow: int | None = None
    ) -> None:
        self.edges[target].send(Header(kind, request.number, request.request_id, flow), packed, request.cancelled)


class StageRunner:
    """Runs one stage: its threads take requests from the inbox, call the stage, and pass results to the outbox."""

    def __init__(
        self, spec: StageSpec, code: StageCode, built: BuiltStage, ended: EndedRequests, report: Report
    ) -> None:
        self.spec, self.built, self.relay = spec, built, spec.relay
        self.outbox = Outbox(spec, code)
        self._inbox = Inbox(spec, ended, built, code.hooks.get("wait_for_fn"))
        self._merge, self._ended, self._report = code.hooks.get("merge_fn"), ended, report
        self._counters: dict[str, float] = dict.fromkeys(COUNTERS, 0)
        self._counting = threading.Lock()

    def deliver(self, source: str, header: Header, value: object, ack: Ack) -> None:
        try:
            if left_out := self._inbox.add(source, header, value, ack):
                self._skip(left_out)
            elif header.kind in ("skip", "cut", "unused"):
                self.outbox.wake()
        except BaseException as error:
            self.fail(header.number, error)

    def fail(self, number: int, error: BaseException) -> None:
        self._count(errors=1)
        self._report(self.spec.name, number, error)

    def drop(self, number: int) -> None:
        self._inbox.drop(number)
        self.outbox.wake()

    def stats(self) -> StageStats:
        stats = StageStats({**self._counters, **self._inbox.gauges()})
        cuda: Any = sys.modules.get("torch.cuda")  # another thread may be halfway through importing it
        if self.spec.gpu is not None or (hasattr(cuda, "is_initialized") and cuda.is_initialized()):
            stats.numbers[VRAM] = sum(map(cuda.max_memory_reserved, range(cuda.device_count())))
        if self.built.stats:
            try:
                stats.own = msgspec.Raw(msgspec.msgpack.encode(self.built.stats()))
            except Exception as error:  # the stage's own code must not take the control channel down
                stats.own = {"error": one_line(error)}
        return stats

    def work(self) -> None:
        """Serve requests forever. One thread runs this for each unit of the stage's concurrency."""
        if self.spec.gpu is not None:
            import torch

            torch.cuda.set_device(self.spec.gpu)  # the current device is per thread
        while True:
            self._serve(self._inbox.take())

    def _serve(self, requests: list[StageRequest]) -> None:
        start = time.perf_counter()
        outputs = self._call_batch(requests) if self.built.settings.batch else [_caught(self._call, requests[0])]
        waited = sum(start - request.queued_at for request in requests)
        self._count(count=len(requests), seconds=time.perf_counter() - start, queue_seconds=waited)
        for request, output in zip(requests, outputs, strict=True):
            if isinstance(error := _caught(self._finish, request, output), BaseException):
                self.fail(request.number, error)
        outputs.clear()  # a traceback holds this frame, and with it the failed call's tensors

    def _finish(self, request: StageRequest, output: object) -> None:
        if not isinstance(output, BaseException):
            self._inbox.payloads(request)  # a request that started on a chunk may yet be left out by a route
        self._inbox.finish(request)
        if request.cancelled.is_set():
            if not request.failed and request.number not in self._ended:  # only this stage is left out
                self._skip(request)
        elif isinstance(output, BaseException):
            self.fail(request.number, output)
        else:
            self.outbox.output(request, output)
            self._report(self.spec.name, request.number, None)

    def _skip(self, request: StageRequest) -> None:
        self.outbox.skip(request)
        self._report(self.spec.name, request.number, None)

    def _call(self, request: StageRequest) -> object:
        context = self._context(request)
        extras: dict[str, object] = {"context": context} if self.built.takes_context else {}
        if self.built.takes_chunks:
            extras["chunks"] = self._inbox.chunks(request)
        payload = None if self.spec.starts_on_chunk else context.payload()
        if request.cancelled.is_set():
            return None
        output = self.built.call(payload, **extras)
        return self._stream(request, output) if inspect.isgenerator(output) else output

    def _stream(self, request: StageRequest, generator: Generator[object, Never, object]) -> object:
        try:
            with closing(generator):
                while not request.cancelled.is_set():
                    self.outbox.chunk(request, next(generator))
        except StopIteration as stop:
            if self.spec.targets != [CLIENT]:  # a terminal's output follows its chunks on one socket
                self.outbox.flush(request)
            return stop.value
        except BaseException:
            self.outbox.flush(request)
            raise
        return None

    def _call_batch(self, requests: list[StageRequest]) -> list[object]:
        """Return an output or an error for each request. If the batch raises, each is retried alone."""
        contexts = [self._context(request) for request in requests]
        outputs: list[object] = [_caught(context.payload) for context in contexts]
        merged = [i for i, output in enumerate(outputs) if not isinstance(output, BaseException)]
        good = [i for i in merged if not requests[i].cancelled.is_set()]
        answers = _caught(self._call_list, [contexts[i] for i in good]) if good else []
        if isinstance(answers, BaseException):
            alone = [_caught(self._call_list, [contexts[i]]) for i in good] if len(good) > 1 else [answers]
            answers = [answer if isinstance(answer, BaseException) else answer[0] for answer in alone]
        for i, answer in zip(good, answers, strict=True):
            outputs[i] = answer
        return outputs

    def _call_list(self, contexts: list[Context]) -> list[object]:
        extras = {"context": contexts} if self.built.takes_context else {}
        outputs = self.built.call([context.payload() for context in contexts], **extras)
        if not isinstance(outputs, list):
            raise GenerationError(f"a batch returned a {type(outputs).__name__}; return a list")
        if len(outputs) != len(contexts):
            cause = f"a batch of {len(contexts)} returned {len(outputs)}"
            return [GenerationError(f"{cause}; return one output for each")] * len(contexts)
        return outputs

    def _context(self, request: StageRequest) -> Context:
        @functools.cache
        def payload() -> object:
            payloads = self._inbox.payloads(request)
            return self._merge(payloads) if self._merge and payloads else next(iter(payloads.values()), None)

        return Context(request.request_id, next(iter(request.client_payload), None), request.cancelled, payload)

    def _count(self, **amounts: float) -> None:
        with self._counting:
            for name, amount in amounts.items():
                self._counters[name] += amount


def _caught(function: Callable[[*Args], T], *args: *Args) -> T | BaseException:
    """Call a function, and return its exception instead of raising it."""
    try:
        return function(*args)
    except BaseException as error:  # even a SystemExit must end the request, not the thread
        return error

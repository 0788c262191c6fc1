"""One stage at work: its threads take requests from the inbox, call the stage, and hand the results to the outbox."""

import functools
import inspect
import threading
import time
from collections.abc import Callable, Generator
from contextlib import closing
from typing import Any

import msgspec

from impasto.errors import GenerationError, one_line
from impasto.graph.api import Context
from impasto.graph.spec import CLIENT, COUNTERS, StageSpec
from impasto.graph.transport.link import Ack, Header
from impasto.graph.worker.factory import Built, Code
from impasto.graph.worker.inbox import Ended, Inbox
from impasto.graph.worker.outbox import Outbox
from impasto.graph.worker.stage_request import StageRequest

Report = Callable[[str, int, BaseException | None], None]  # a request failed in a stage, or passed it


class Runner:
    def __init__(self, spec: StageSpec, code: Code, built: Built, ended: Ended, report: Report) -> None:
        self.spec, self.built, self.relay = spec, built, spec.relay
        self.outbox = Outbox(spec, code)
        self._inbox = Inbox(spec, ended, built.settings.batch, built.takes_context, code.hooks.get("wait_for_fn"))
        self._merge, self._ended, self._report = code.hooks.get("merge_fn"), ended, report
        self._counters: dict[str, float] = dict.fromkeys(COUNTERS, 0)
        self._counting = threading.Lock()

    def deliver(self, source: str, header: Header, value: Any, ack: Ack) -> None:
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

    def stats(self) -> dict[str, Any]:
        own: dict[str, Any] = {}
        if report := self.built.stats:
            try:
                own = {"own": msgspec.Raw(msgspec.msgpack.encode(report()))}
            except Exception as error:  # which must not take the control channel down
                own = {"own": {"error": one_line(error)}}
        return {**self._counters, **self._inbox.gauges(), **own}

    def work(self) -> None:
        if self.spec.gpu is not None:
            import torch

            torch.cuda.set_device(self.spec.gpu)  # it is a setting of each thread
        while True:
            self._serve(self._inbox.take())

    def _serve(self, visits: list[StageRequest]) -> None:
        start = time.perf_counter()
        outputs = self._call_batch(visits) if self.built.settings.batch else [_caught(self._call, visits[0])]
        waited = sum(start - visit.queued_at for visit in visits)
        self._count(count=len(visits), seconds=time.perf_counter() - start, queue_seconds=waited)
        for visit, output in zip(visits, outputs, strict=True):
            if isinstance(error := _caught(self._conclude, visit, output), BaseException):
                self.fail(visit.number, error)
        outputs.clear()  # a traceback holds this frame, and with it the failed call's tensors

    def _conclude(self, visit: StageRequest, output: Any) -> None:
        if not isinstance(output, BaseException):
            self._inbox.payloads(visit)  # one that started on a chunk may yet be left out by a route
        self._inbox.finish(visit)
        if visit.cancelled.is_set():
            if not visit.failed and visit.number not in self._ended:  # left out, and the request goes on
                self._skip(visit)
        elif isinstance(output, BaseException):
            self.fail(visit.number, output)
        else:
            self.outbox.output(visit, output)
            self._report(self.spec.name, visit.number, None)

    def _skip(self, visit: StageRequest) -> None:
        self.outbox.skip(visit)
        self._report(self.spec.name, visit.number, None)

    def _call(self, visit: StageRequest) -> Any:
        context = self._context(visit)
        extras: dict[str, Any] = {"context": context} if self.built.takes_context else {}
        if self.built.takes_chunks:
            extras["chunks"] = self._inbox.chunks(visit)
        payload = None if self.spec.starts_on_chunk else context.payload()
        if visit.cancelled.is_set():
            return None
        output = self.built.call(payload, **extras)
        return self._stream(visit, output) if inspect.isgenerator(output) else output

    def _stream(self, visit: StageRequest, generator: Generator[Any, Any, Any]) -> Any:
        try:
            with closing(generator):
                while not visit.cancelled.is_set():
                    self.outbox.chunk(visit, next(generator))
        except StopIteration as stop:
            if self.spec.targets != [CLIENT]:  # a terminal's output follows its chunks on one socket
                self.outbox.flush(visit)
            return stop.value
        except BaseException:
            self.outbox.flush(visit)
            raise

    def _call_batch(self, visits: list[StageRequest]) -> list[Any]:
        """An output or an error for each. If a batch raises, each is tried alone, so that only the culprit fails."""
        contexts = [self._context(visit) for visit in visits]
        outputs = [_caught(context.payload) for context in contexts]
        good = [i for i, visit in enumerate(visits) if not (visit.cancelled.is_set() or _failed(outputs[i]))]
        answers = _caught(self._call_list, [contexts[i] for i in good]) if good else []
        if _failed(answers):
            alone = [_caught(self._call_list, [contexts[i]]) for i in good] if len(good) > 1 else [answers]
            answers = [answer if _failed(answer) else answer[0] for answer in alone]
        for i, answer in zip(good, answers, strict=True):
            outputs[i] = answer
        return outputs

    def _call_list(self, contexts: list[Context]) -> list[Any]:
        extras = {"context": contexts} if self.built.takes_context else {}
        outputs = self.built.call([context.payload() for context in contexts], **extras)
        if not isinstance(outputs, list):
            raise GenerationError(f"a batch returned a {type(outputs).__name__}; return a list")
        if len(outputs) != len(contexts):
            miscount = GenerationError(
                f"a batch of {len(contexts)} returned {len(outputs)}; return one output for each"
            )
            return [miscount] * len(contexts)
        return outputs

    def _context(self, visit: StageRequest) -> Context:
        @functools.cache
        def payload() -> Any:
            payloads = self._inbox.payloads(visit)
            return self._merge(payloads) if self._merge and payloads else next(iter(payloads.values()), None)

        return Context(visit.request_id, next(iter(visit.request), None), visit.cancelled, payload)

    def _count(self, **amounts: float) -> None:
        with self._counting:
            for name, amount in amounts.items():
                self._counters[name] += amount


def _caught(function: Callable[..., Any], *args: Any) -> Any:
    try:
        return function(*args)
    except BaseException as error:  # even a SystemExit must end the request, not the thread
        return error


def _failed(outcome: Any) -> bool:
    return isinstance(outcome, BaseException)

"""Where a stage's chunks and output go."""

from collections.abc import Mapping
from typing import Any

from impasto.graph.hooks import chosen
from impasto.graph.spec import CLIENT, StageSpec
from impasto.graph.transport.codec import Packed, pack
from impasto.graph.transport.link import PAYLOAD_LANE, Header, Kind, Link
from impasto.graph.worker.factory import Code
from impasto.graph.worker.stage_request import StageRequest


class Outbox:
    def __init__(self, spec: StageSpec, code: Code) -> None:
        self._spec, self._code = spec, code
        self.links: Mapping[str, Link] = {}

    def chunk(self, visit: StageRequest, value: Any) -> None:
        packed = pack(value, "chunk")
        for target in self._spec.stream_to or [CLIENT]:
            self._send(target, "chunk", visit, packed, lane=visit.number)

    def flush(self, visit: StageRequest) -> None:
        """Wait until the client has this stage's chunks, as the request's end will reach it by another way."""
        if not self._spec.stream_to:
            self._send(CLIENT, "end", visit, lane=-visit.number)
            self.links[CLIENT].credits.drain(-visit.number, visit.cancelled)

    def output(self, visit: StageRequest, value: Any) -> None:
        spec, hooks = self._spec, self._code.hooks
        routed, told = spec.targets, spec.stream_to
        if route := hooks.get("route_fn"):
            routed = chosen(route(visit.request_id, value), spec.targets, "route_fn")
        if (done_to := hooks.get("stream_done_to_fn")) and (answer := done_to(visit.request_id, value)) is not None:
            told = chosen(answer, spec.stream_to, "stream_done_to_fn", may_be_empty=True)
        projections = self._code.projections
        whole = pack(value, "output") if any(target not in projections for target in routed) else None
        payloads = {
            target: pack(projections[target](value), f"the projection for {target}") if target in projections else whole
            for target in routed
        }
        # Skips go first, so that a receiver that was left out does not take the end of its stream for a success.
        for target in spec.targets:
            if target not in routed:
                self._send(target, "skip", visit)
        for target in spec.stream_to:
            self._send(target, "end" if target in told else "cut", visit)
        for target, packed in payloads.items():
            self._send(target, "payload", visit, packed, lane=PAYLOAD_LANE)

    def skip(self, visit: StageRequest) -> None:
        for target in self._spec.targets:
            self._send(target, "skip", visit)
        for target in self._spec.stream_to:
            self._send(target, "cut" if visit.streamed or visit.cut else "unused", visit)

    def wake(self) -> None:
        """Let a sender that waits for a credit see that its request was cancelled."""
        for link in self.links.values():
            link.credits.wake()

    def _send(
        self, target: str, kind: Kind, visit: StageRequest, packed: Packed | None = None, lane: int | None = None
    ) -> None:
        self.links[target].send(Header(kind, visit.number, visit.request_id, lane), packed, visit.cancelled)

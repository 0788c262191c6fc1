"""A graph's topology, and validation that every request can get through it."""

import graphlib
import itertools
from collections.abc import Iterable, Sequence

from impasto.errors import RequestError, suggestion
from impasto.graph.config.fields import StageConfig

MAX_STAGES = 256


class Topology:
    """The edges between a graph's stages: payload edges (`next`) and stream edges (`stream_to`)."""

    def __init__(self, stages: Sequence[StageConfig], entry: str) -> None:
        if len(stages) > MAX_STAGES:
            raise RequestError(f"is over the limit of {MAX_STAGES} stages; merge some", "stages")
        self.entry = entry
        self.names = [stage.name for stage in stages]
        self.stages = {stage.name: stage for stage in stages}
        self.terminals = [stage.name for stage in stages if stage.terminal]
        self.senders = {name: [stage.name for stage in stages if name in stage.targets] for name in self.names}
        self.streamers = {name: [stage.name for stage in stages if name in stage.stream_to] for name in self.names}

    def order(self) -> list[str]:
        """Return the stages' names in topological order."""
        upstream = {name: self.senders[name] + self.streamers[name] for name in self.names}
        return list(graphlib.TopologicalSorter(upstream).static_order())

    def downstream(self, starts: Iterable[str]) -> set[str]:
        """Return `starts` and every stage reachable from them."""
        found, pending = set(), list(starts)
        while pending:
            if (name := pending.pop()) not in found:
                found.add(name)
                pending += self.stages[name].targets + self.stages[name].stream_to
        return found

    def starts_on_chunk(self, name: str) -> bool:
        """Whether a stage starts at its first chunk: it allows that, and its payload may come only after the stream."""
        if not (self.stages[name].can_accept_stream_before_payload and self.streamers[name]):
            return False
        return not self.senders[name] or not self.downstream(self.streamers[name]).isdisjoint(self.senders[name])

    def require(self, name: str, field: str) -> None:
        if name not in self.stages:
            hint = suggestion(name, self.names, f"the stages are {', '.join(self.names)}")
            raise RequestError(f"there is no stage {name}; {hint}", field)

    def validate(self, fused: Sequence[Sequence[str]]) -> None:
        self._validate_names()
        self._validate_paths()
        for stage in self.stages.values():
            self._validate_inputs(stage)
        self._validate_joins()
        members = [name for group in fused for name in group]
        for name in members:
            self.require(name, "fused_stages")
            if members.count(name) > 1:
                raise RequestError(f"{name} is listed twice; a stage belongs to one group", "fused_stages")
        for group in fused:
            if reason := self._why_not_fusable(group):
                raise RequestError(f"cannot fuse [{', '.join(group)}]: {reason}", "fused_stages")

    def _validate_names(self) -> None:
        self.require(self.entry, "entry_stage")
        for name, stage in self.stages.items():
            if self.names.count(name) > 1:
                raise RequestError(f"two stages are named {name}; rename one", "stages")
            for field in ("next", "stream_to", "wait_for"):
                for other in getattr(stage, field) or ():
                    self.require(other, f"stages.{name}.{field}")

    def _validate_paths(self) -> None:
        try:
            self.order()
        except graphlib.CycleError as error:
            remedy = "remove one of its edges" if self.terminals else "no stage is terminal, so make the last one so"
            raise RequestError(f"{' -> '.join(error.args[1])} is a cycle; {remedy}", "stages") from None
        reached = self.downstream([self.entry])
        if unreachable := ", ".join(name for name in self.names if name not in reached):
            raise RequestError(f"{unreachable} is unreachable from {self.entry}; route to it, or remove it", "stages")

    def _validate_inputs(self, stage: StageConfig) -> None:
        name, senders = stage.name, self.senders[stage.name]
        field = f"stages.{name}.wait_for"
        if missing := ", ".join(source for source in stage.wait_for or () if source not in senders):
            raise RequestError(f"{missing} never sends to {name}; add {name} to its next, or do not wait for it", field)
        if stage.wait_for and (unlisted := ", ".join(source for source in senders if source not in stage.wait_for)):
            raise RequestError(f"{unlisted} sends to {name}, which does not wait for it; list it", field)
        if name != self.entry and not senders and not stage.can_accept_stream_before_payload:
            cause = f"gets chunks from {', '.join(self.streamers[name])} but never a payload"
            raise RequestError(f"{cause}; set can_accept_stream_before_payload, or route to it", f"stages.{name}")

    def _validate_joins(self) -> None:
        """Refuse a stage that gets two payloads for every request and does not join them."""
        always_run = {self.entry}  # no route_fn can skip these
        for name in self.order():
            sources = [other for other in self.senders[name] if other in always_run and not self.stages[other].route_fn]
            if len(sources) > 1 and not self.stages[name].wait_for:
                cause = f"gets a payload from each of {', '.join(sources)}"
                raise RequestError(f"{cause}; join them with wait_for and merge_fn", f"stages.{name}")
            if sources:
                always_run.add(name)

    def _why_not_fusable(self, group: Sequence[str]) -> str | None:
        stages = [self.stages[name] for name in group]
        if len(group) < 2:
            return "a group needs two stages or more"
        start = self.names.index(group[0])
        if self.names[start : start + len(group)] != list(group):
            return "they must be adjacent in stages, and in that order"
        for stage, after in itertools.pairwise(stages):
            if stage.targets != [after.name] or stage.route_fn:
                return f"{stage.name} must send to {after.name} alone, with no route_fn"
            if after.wait_for or self.senders[after.name] != [stage.name]:
                return f"{after.name} has fan-in, which only the first of a group may have"
        if parallel := [stage.name for stage in stages if stage.tp_size > 1]:
            return f"{parallel[0]} is tensor-parallel; leave it out"
        if len(gpus := sorted({gpu for stage in stages for gpu in stage.gpus})) > 1:
            return f"they are on GPUs {gpus}; put them on one"
        return None

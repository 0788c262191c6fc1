"""Renders a stage graph and its placement as text or as a Mermaid flowchart."""

from collections.abc import Iterator

from impasto.cli.terminal import table
from impasto.graph.config.graph_config import GraphConfig
from impasto.graph.config.plan import PlacementPlan


def placement(config: GraphConfig, plan: PlacementPlan) -> str:
    """Return tables of the processes, the stages' relays and the reserved GPU memory."""
    rows = [["process", "stages", "device", "threads"]]
    for process in plan.processes:
        gpus = [f"GPU {gpu}" + (f" ({share:g})" if share else "") for gpu, share in process.gpus.items()]
        rows.append([process.name, ", ".join(process.stages), ", ".join(gpus) or "CPU", str(process.threads)])
    relays = [["stage", "relay", "slot", "credits", "rank", "receives on"]]
    for name, stage in plan.stages.items():
        relay = stage.relay
        how = ["fused", "-"] if stage.fused_to else [relay.backend, f"{relay.slot_bytes >> 20} MB"]
        relays.append([name, *how, str(relay.credits), f"{relay.rank} of {relay.world_size}", relay.device])
    limit = config.placement.max_total_gpu_memory_fraction_per_gpu
    booked = "\n".join(f"GPU {gpu}: {total:g} of {limit:g} booked" for gpu, total in plan.gpus.items())
    tables = ["\n".join(table(each, indent="")) for each in (rows, relays)]
    return "\n\n".join(filter(None, [*tables, booked]))


def text(config: GraphConfig, plan: PlacementPlan) -> str:
    """Return the stages in topological order, each with its outgoing edges beneath it."""
    topology = config.topology
    lines = [f"client ──> {topology.entry}"]
    for name in topology.order():
        edges = list(_edges(config, name))
        lines += ["", f"{name}  [{_stage_label(config, plan, name)}]"]
        for index, (target, streams, notes) in enumerate(edges):
            arrow = ("└" if index == len(edges) - 1 else "├") + ("~~>" if streams else "──>")
            lines.append(f"  {arrow} {target or 'client'}" + (f"  ({notes})" if notes else ""))
    return "\n".join(lines)


def mermaid(config: GraphConfig, plan: PlacementPlan) -> str:
    ids = {name: f"s{index}" for index, name in enumerate(plan.stages)} | {"": "reply"}
    lines = ["flowchart LR", f"  request([client]) --> {ids[config.topology.entry]}", "  reply([client])"]
    for name in plan.stages:
        lines.append(f'  {ids[name]}["{name}<br>{_stage_label(config, plan, name)}"]')
        for target, streams, notes in _edges(config, name):
            label = f'|"{notes}"|' if notes else ""
            lines.append(f"  {ids[name]} {'-.->' if streams else '-->'}{label} {ids[target]}")
    return "\n".join(lines)


def _stage_label(config: GraphConfig, plan: PlacementPlan, name: str) -> str:
    stage = config.topology.stages[name]
    notes = ["process " + ", ".join(process.name for process in plan.processes if name in process.stages)]
    notes += ["GPU " + ", ".join(map(str, stage.gpus))] if stage.gpus else []
    notes += [f"joins {'some of ' if stage.wait_for_fn else ''}{', '.join(stage.wait_for)}"] if stage.wait_for else []
    return "; ".join(notes)


def _edges(config: GraphConfig, name: str) -> Iterator[tuple[str, bool, str]]:
    """Yield each outgoing edge: its target ("" is the client), whether it streams, and its label."""
    stage = config.topology.stages[name]
    for target in stage.stream_to:
        yield target, True, "stream"
    fused = any(name in group[:-1] for group in config.fused_stages)
    for target in stage.next or [""]:
        notes = {"if routed": stage.route_fn, "projected": target in stage.project_payload, "fused": fused}
        yield target, False, ", ".join(note for note, applies in notes.items() if applies)

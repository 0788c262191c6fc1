"""`impasto graph`, which validates or draws a stage graph without calling a factory or loading weights."""

import re
from collections.abc import Iterator, Sequence

from impasto.cli.flags import Parser
from impasto.cli.terminal import table
from impasto.errors import RequestError
from impasto.graph.builtin import BUILTINS
from impasto.graph.config.graph_config import GraphConfig
from impasto.graph.config.load import load_config
from impasto.graph.config.plan import PlacementPlan, make_plan
from impasto.graph.graph import check_pythons, unsupported
from impasto.graph.hooks import import_hook
from impasto.graph.worker.factory import import_code
from impasto.utils.parsing import parse_yaml

_OVERRIDES = "Any other flag overrides a field, an option or a role's setting: --talker-gpu 1, --ray-address auto."


def run_graph(words: Sequence[str]) -> int:
    parser = Parser(prog="impasto graph", description="Check or draw a stage graph.", epilog=_OVERRIDES)
    parser.add_argument("action", choices=["check", "show"], help="validate it and print its placement, or draw it")
    parser.add_argument("graph", metavar="GRAPH", help=f"a YAML or JSON file, a checkpoint, or: {', '.join(BUILTINS)}")
    parser.add_argument("--mermaid", action="store_true", default=False, help="draw it as a Mermaid flowchart")
    args, others = parser.parse_known_args(words)
    if args.mermaid and args.action != "show":
        raise RequestError("--mermaid is for `impasto graph show`; drop it")
    config = load_config(args.graph, **parse_overrides(others))
    plan = make_plan(config)
    if args.action == "show":
        print((render_mermaid if args.mermaid else render_text)(config, plan))
        return 0
    check_pythons(config, plan)
    elsewhere = [name for process in plan.processes if process.python for name in process.stages]
    for stage in plan.stages.values():
        if stage.name not in elsewhere:
            import_code(stage, config.folder)
    if config.terminal_stages_fn:
        import_hook(config.terminal_stages_fn, "terminal_stages_fn", config.folder)
    print(f"{args.graph} is valid.\n\n{_placement_tables(config, plan)}")
    if elsewhere:
        print(f"note: the code of {', '.join(elsewhere)} is for another environment, and was not imported")
    for refusal in unsupported(config):
        print(f"note: {refusal}")
    return 0


def parse_overrides(words: Sequence[str]) -> dict[str, object]:
    """Parse `--some-name VALUE` into keywords for `load_config`. Lists and maps are YAML; other values stay text."""
    overrides: dict[str, object] = {}
    pending = list(words)
    while pending:
        word, equals, value = pending.pop(0).partition("=")
        if not word.startswith("--"):
            raise RequestError(f"{word!r} belongs to no flag; write several values as one list, like '[a, b]'")
        if not equals:
            value = pending.pop(0) if pending and not pending[0].startswith("--") else "true"
        name = word[2:].replace("-", "_")
        value = f"[{value}]" if name.endswith("_gpu") and re.fullmatch(r"\d+(,\d+)+", value) else value
        overrides[name] = parse_yaml(value, "it", word) if value.startswith(("[", "{")) else value
    return overrides


def _placement_tables(config: GraphConfig, plan: PlacementPlan) -> str:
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


def render_text(config: GraphConfig, plan: PlacementPlan) -> str:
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


def render_mermaid(config: GraphConfig, plan: PlacementPlan) -> str:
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

"""`impasto graph`, which validates or draws a stage graph without calling a factory or loading weights."""

import re
from collections.abc import Sequence

from impasto.cli import draw
from impasto.cli.flags import Parser
from impasto.errors import RequestError
from impasto.graph.builtin import BUILTINS
from impasto.graph.config.load import load_config
from impasto.graph.config.plan import make_plan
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
        print((draw.mermaid if args.mermaid else draw.text)(config, plan))
        return 0
    check_pythons(config, plan)
    elsewhere = [name for process in plan.processes if process.python for name in process.stages]
    for stage in plan.stages.values():
        if stage.name not in elsewhere:
            import_code(stage, config.folder)
    if config.terminal_stages_fn:
        import_hook(config.terminal_stages_fn, "terminal_stages_fn", config.folder)
    print(f"{args.graph} is valid.\n\n{draw.placement(config, plan)}")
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

"""Lists the public interface (Python names, flags and routes) as (group, word) pairs.

Run this file to add what is new to interface.txt. It never removes anything.
"""

import contextlib
import dataclasses
import inspect
import io
import re
from collections import defaultdict
from pathlib import Path

from fastapi import FastAPI
from pydantic import BaseModel

import impasto
import impasto.accelerators
import impasto.external
import impasto.graph
from impasto.cli.main import main
from impasto.options import ModelOptions
from impasto.server.app import TASK_ROUTERS
from impasto.server.routes import control, models, pages

FILE = Path(__file__).with_name("interface.txt")
# Members that serve Impasto's other modules. They are in no doc, and no promise covers them.
INNER = {
    *("processor", "as_given", "on_lost_rank", "submit_call", "submit_work", "follow_pipeline", "needed_inputs"),
    *("costs", "set_monitor", "submit_between_steps", "release_memory", "concurrency"),
    *("but", "given", "parse", "pick", "model_config", "model_post_init", "targets", "topology"),
}


def arguments(function):
    """Yield a signature's words: `name@2` is positional at index 2, `name=` is optional, `*` and `**` are variadic."""
    parameters = [given for given in inspect.signature(function).parameters.values() if given.name != "self"]
    for position, given in enumerate(parameters):
        if given.kind in (given.VAR_POSITIONAL, given.VAR_KEYWORD):
            yield "*" if given.kind == given.VAR_POSITIONAL else "**"
            continue
        yield given.name if given.kind == given.KEYWORD_ONLY else f"{given.name}@{position}"
        if given.default is not given.empty:
            yield f"{given.name}="


def members(name, kind):
    ours = [base for base in kind.__mro__ if base.__module__.startswith("impasto")]
    found = {key for base in ours for key in [*vars(base), *inspect.get_annotations(base)] if not key.startswith("_")}
    for base in ours:
        if "__init__" in vars(base) and not dataclasses.is_dataclass(base) and not issubclass(base, BaseModel):
            found |= {*re.findall(r"self\.([a-z]\w*)(?:: [^=\n]+)? = ", inspect.getsource(base.__init__))}
    protocols = {"__enter__", "__iter__", "__aiter__", "__await__"}
    found -= INNER
    yield name, found | {key for key in protocols if any(key in vars(base) for base in ours)}
    if issubclass(kind, Exception):
        yield f"{name} is a", {base.__name__ for base in kind.__mro__[1:-3]}
    for key in found:
        if inspect.isroutine(method := getattr(kind, key, None)):
            yield f"{name}.{key}()", set(arguments(method))


def python():
    seen = set()
    for module in (impasto, impasto.accelerators, impasto.graph, impasto.external):
        yield module.__name__, set(module.__all__)
        for name in module.__all__:
            if (value := getattr(module, name)) not in seen and callable(value):
                seen.add(value)
                yield from members(name, value) if inspect.isclass(value) else [(f"{name}()", set(arguments(value)))]
    # Not at the top: only `impasto`'s lazy names, used above, keep bitsandbytes from asking the hub for a kernel.
    from impasto.sglang import GenerationResult

    yield from members("GenerationResult", GenerationResult)  # what DiffGenerator returns
    yield "Engine.from_pretrained(**)", set(ModelOptions.model_fields)


def flags():
    for command in ("generate", "tune", "serve", "info", "graph", "check", "bench model", "bench serve"):
        with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
            main([*command.split(), "--help"])
        yield f"impasto {command}", set(re.findall(r"(?m)^  (--[\w-]+)", text.getvalue()))


def routes():
    app = FastAPI()
    for router in (*(router for _, router in TASK_ROUTERS), models.router, control.router, pages.router):
        app.include_router(router)
    spec = app.openapi()

    def fields(schema, prefix=""):
        if "$ref" in schema:
            schema = spec["components"]["schemas"][schema["$ref"].rpartition("/")[2]]
        for part in [*schema.get("anyOf", []), *schema.get("oneOf", []), *filter(None, [schema.get("items")])]:
            yield from fields(part, prefix)
        for name, part in schema.get("properties", {}).items():
            yield prefix + name
            yield from fields(part, f"{prefix}{name}.")

    def body(part):
        return set(fields(part.get("content", {}).get("application/json", {}).get("schema", {})))

    for path, operations in spec["paths"].items():
        yield f"route {path}", set(map(str.upper, operations))
        for method, operation in operations.items():
            named = {parameter["name"] for parameter in operation.get("parameters", [])}
            yield f"{method.upper()} {path} takes", named | body(operation.get("requestBody", {}))
            yield f"{method.upper()} {path} gives", body(operation["responses"]["200"])


def present():
    return {(group, word) for group, words in (*python(), *flags(), *routes()) for word in words}


def pinned():
    lines = (line.split(": ") for line in FILE.read_text().splitlines())
    return {(group, word) for group, words in lines for word in words.split()}


if __name__ == "__main__":
    groups = defaultdict(list)
    for group, word in sorted(pinned() | present()):
        groups[group].append(word)
    FILE.write_text("".join(f"{group}: {' '.join(words)}\n" for group, words in groups.items()))

"""`impasto bench`. This process never imports torch: a model runs in workers, and a server is reached by HTTP."""

import asyncio
import json
import sys
from collections.abc import Callable, Sequence
from contextlib import closing

from impasto.bench.comparison import Comparison
from impasto.bench.contenders import Contender, choose_contenders
from impasto.bench.load_test import render_load_test, run_load_test
from impasto.bench.options import ComparisonOptions, LoadTestOptions
from impasto.bench.report import render, summarize
from impasto.cli.config import ConfigFile, with_config
from impasto.cli.flags import Parser
from impasto.options import ModelOptions, WorkerOptions
from impasto.request import Request, read_prompts
from impasto.runtime import interpreter
from impasto.utils.files import check_writable, write_text

_COMMANDS = {
    "model": "compare stock diffusers with Impasto's modes, on this model and device",
    "serve": "load an OpenAI-style image or video server, and measure its throughput and latency",
}


def bench_command(words: Sequence[str]) -> tuple[Parser, Callable[[Parser, Sequence[str]], int]]:
    """Return the parser of the subcommand in `words`, and the function that runs it and returns the exit status."""
    summary = _COMMANDS[Parser(prog="impasto bench").choose_command(words, _COMMANDS)]
    parser = Parser(prog=f"impasto bench {words[0]}", description=f"{summary[0].upper()}{summary[1:]}.")
    if words[0] == "serve":
        parser.add_schema("load", LoadTestOptions)
        return parser, _run_serve
    parser.usage = "%(prog)s MODEL [flags]"
    parser.add_argument("model", nargs="?", metavar="MODEL", help="a hub id, folder, file or demo; also --model-path")
    parser.add_argument("--config", metavar="FILE", help="flags from JSON or YAML, or from an output's record")
    parser.add_schema("comparison", ComparisonOptions)
    parser.add_schema("sampling and speed", Request)
    parser.add_schema("model", ModelOptions, without=["served_model_name", "embedding_cache_mb"])
    parser.add_schema("environment", WorkerOptions)
    return parser, _run_model


def _run_model(parser: Parser, words: Sequence[str]) -> int:
    typed = parser.parse(words)
    values = with_config(typed, ConfigFile(typed["config"]) if "config" in typed else None, parser.fields)
    model, request = ModelOptions.parse(ModelOptions.pick(values)), Request.parse(Request.pick(values))
    options = ComparisonOptions.parse(ComparisonOptions.pick(values))
    if request.prompt_path is not None:
        request = request.but(prompt_path=None, prompt=read_prompts(request.prompt_path))
    contenders = choose_contenders(model, request.but(prompt=request.prompts[0]), options.contenders)
    return _compare(contenders, request, options, WorkerOptions.parse(WorkerOptions.pick(values)).worker_python)


def _compare(contenders: list[Contender], request: Request, options: ComparisonOptions, python: str | None) -> int:
    if python:
        interpreter.check_python(python, interpreter.ENGINE_NEEDS)
    if options.output_file:
        check_writable(options.output_file)
    with closing(Comparison(contenders, request, options, python, _say).run()) as progress:
        for finished in progress:
            if options.output_file:  # after each contender, so that an interrupted run leaves what it has
                write_text(options.output_file, json.dumps(summarize(finished, options.interleave), indent=2) + "\n")
    print(*render(finished, options.interleave), sep="\n")
    return int(any(each.error for each in finished))


def _run_serve(parser: Parser, words: Sequence[str]) -> int:
    values = parser.parse(words)
    values["model"] = values.pop("model_path", None)  # the parser's name for it
    return _load_test(LoadTestOptions.parse(values))


def _load_test(options: LoadTestOptions) -> int:
    if options.output_file:
        check_writable(options.output_file)
    results = asyncio.run(run_load_test(options, _say))
    print(*render_load_test(results), sep="\n")
    if options.output_file:
        write_text(options.output_file, json.dumps(results, indent=2) + "\n")
    return int(results["failed_requests"] > 0)


def _say(line: str) -> None:
    print(line, file=sys.stderr, flush=True)

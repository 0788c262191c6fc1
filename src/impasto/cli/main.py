"""The `impasto` command. Help and flag errors are answered before torch is imported."""

import os
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from impasto.batch.options import BatchOptions, row_defaults
from impasto.cli.command import CommandReader, with_warmup
from impasto.cli.config import ConfigFile, with_config
from impasto.cli.flags import Parser, flag
from impasto.cli.serve import add_serving_flags, graph_named, has_models, run_serve, serve_options
from impasto.errors import ImpastoError, RequestError, one_line
from impasto.media.formats import check_format
from impasto.options import InfoOptions, ModelOptions, OutputOptions, TuneOptions, WorkerOptions
from impasto.peers.variables import unread_variables
from impasto.request import ACCELERATOR_FIELDS, DEFAULT_FIELDS, LORA_FIELDS, Request, read_prompts
from impasto.runtime import interpreter
from impasto.utils.libraries import configure_libraries, fast_imports
from impasto.utils.problems import SeveralErrors
from impasto.version import __version__

_COMMANDS = {
    "generate": "make images, video or audio with any diffusers pipeline",
    "tune": "search for a plan that runs a model faster, and measure its fidelity",
    "serve": "serve models or stage graphs over OpenAI's media API",
    "info": "say what a model makes, takes and needs; with no model, what this machine has",
    "graph": "check or draw a stage graph",
    "check": "try each device feature on the bundled model, against stock diffusers",
    "bench": "time a model against stock diffusers, or a server under load",
}
_GRAPH_HELP = "serve a stage graph, such as voice; with it, --help lists that graph's own flags"
_REEXECUTED = "_IMPASTO_IN_WORKER_PYTHON"


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command and return its exit status: 2 for a bad option, and 1 for any other failure."""
    fields: list[str] = []
    try:
        words = list(sys.argv[1:] if argv is None else argv)
        command = _command(words)
        if command == "graph":
            with fast_imports():
                from impasto.cli.graph import run_graph

            return run_graph(words[1:])
        if command == "check":
            from impasto.cli.check import run_check

            with _sigterm_as_ctrl_c():
                return run_check(words[1:])
        if command == "bench":
            from impasto.cli.bench import bench_command

            parser, run = bench_command(words[1:])
            fields = [*parser.fields, "config"]
            if words[1] == "model":
                _print_notes(unread_variables(os.environ))
            with _sigterm_as_ctrl_c():
                return run(parser, words[2:])
        parser = _parser(command)
        fields = [*parser.fields, "config"]
        config = None if (file := parser.peek(words[1:], "config")) is None else ConfigFile(file)
        if command == "serve" and has_models(words[1:], parser, config):
            from impasto.cli.serve_models import read_models
            from impasto.server.main import serve

            models = read_models(words[1:], parser, config)
            _print_notes(models.notes)
            serve(models.options, models.specs)
            return 0
        if command == "serve" and (graph := graph_named(words[1:], parser, config)) is not None:
            from impasto.cli.serve_graph import run_serve_graph

            _print_notes(unread_variables(os.environ))
            run_serve_graph(graph, words[1:], parser, config)
            return 0
        if command in ("generate", "serve"):
            reader = CommandReader(parser)
            values, notes = reader.read(words[1:], config), reader.notes
        else:
            values, notes = with_config(parser.parse(words[1:]), config, parser.fields), unread_variables(os.environ)
        if command != "serve":
            _exec_in_worker_python(values, words, config)
        _print_notes(notes)
        _dispatch(command, values)
    except SeveralErrors as several:
        lines = [_describe(error, fields) for error in several.errors]
        return _fail(f"{len(lines)} things must change:", 2, lines)
    except RequestError as error:
        return _fail(_describe(error, fields), 2)
    except (ImpastoError, OSError) as error:
        return _fail(str(error), 1)
    except ImportError as error:
        hint = f"repair the environment, starting from `{sys.executable} -m pip check`"
        return _fail(f"a library cannot be imported ({one_line(error)}); {hint}", 1)
    except KeyboardInterrupt as stop:
        status = _fail("terminated", 143) if isinstance(stop, _Terminated) else _fail("interrupted", 130)
        os._exit(status)  # do not wait for the engine's thread, which may be in a long download or decode
    return 0


class _Terminated(KeyboardInterrupt):
    """The process received SIGTERM."""


@contextmanager
def _sigterm_as_ctrl_c() -> Iterator[None]:
    """Raise SIGTERM as a KeyboardInterrupt, so that a half-written file is removed."""

    def stop(*_: object) -> None:
        raise _Terminated

    before = signal.signal(signal.SIGTERM, stop)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def _command(words: list[str]) -> str:
    parser = Parser(prog="impasto", description="An inference engine for generative media.")
    parser.add_argument("--version", action="version", version=f"impasto {__version__}")
    return parser.choose_command(words, _COMMANDS)


def _parser(command: str) -> Parser:
    usage, summary = f"%(prog)s {'[MODEL]' if command == 'info' else 'MODEL'} [flags]", _COMMANDS[command]
    parser = Parser(prog=f"impasto {command}", usage=usage, description=f"{summary[0].upper()}{summary[1:]}.")
    parser.add_argument("model", nargs="?", metavar="MODEL", help="a hub id, folder, file or demo; also --model-path")
    parser.add_argument("--config", metavar="FILE", help="flags from JSON or YAML, or from an output to make again")
    if command == "generate":
        parser.add_schema("sampling and speed", Request)
        parser.add_schema("output", OutputOptions)
        parser.add_schema("batch work", BatchOptions)
    elif command == "serve":
        parser.add_argument("--graph", metavar="FILE_OR_NAME", help=_GRAPH_HELP)
        add_serving_flags(parser)
        per_request = [name for name in Request.model_fields if name not in DEFAULT_FIELDS]
        parser.add_schema("defaults for requests", Request, without=per_request)
    elif command == "tune":
        parser.add_schema("tuning (give --speedup, --min-psnr or --min-score)", TuneOptions)
        parser.add_schema("sampling", Request, without=[*ACCELERATOR_FIELDS, *TuneOptions.model_fields])
    elif command == "info":
        parser.add_schema("another machine", InfoOptions)
        others = [name for name in Request.model_fields if name not in ("height", "width", "num_frames", *LORA_FIELDS)]
        parser.add_schema("the output and the LoRAs to plan for", Request, without=others)
    parser.add_schema("model", ModelOptions, without=["served_model_name"] if command == "tune" else [])
    if command != "serve":
        parser.add_schema("environment", WorkerOptions)
    return parser


def _exec_in_worker_python(values: dict[str, object], words: list[str], config: ConfigFile | None) -> None:
    """Apply --worker-python to a command that has no worker process, by replacing this process."""
    python = WorkerOptions.parse(WorkerOptions.pick(values)).worker_python
    if os.environ.pop(_REEXECUTED, None) or python is None:
        return
    if config and not config.path.is_file():
        raise RequestError("is a pipe, which --worker-python would have to read again; give a file", "config")
    interpreter.check_python(python, interpreter.ENGINE_NEEDS)
    command = interpreter.command(python, "impasto", *words)
    os.execve(command[0], command, os.environ | {_REEXECUTED: "1"})


def _dispatch(command: str, values: dict[str, object]) -> None:
    if command == "info" and values.keys() <= WorkerOptions.model_fields.keys():
        with fast_imports():
            from impasto.cli.machine import run_machine

        return run_machine()
    if command == "generate" and (table := BatchOptions.parse(BatchOptions.pick(values)).requests):
        return _generate_batch(table, values)
    ranges = TuneOptions.pick(values) if command == "tune" else {}
    request = Request.parse(Request.pick(values) | dict.fromkeys(Request.pick(ranges)))
    model = ModelOptions.parse(ModelOptions.pick(values))
    if request.prompt_path is not None:
        request = request.but(prompt_path=None, prompt=read_prompts(request.prompt_path))
    model = with_warmup(model, request, is_only_request=command == "generate")
    configure_libraries()
    if command == "info":
        with fast_imports():
            from impasto.cli.info import run_info

        run_info(model, InfoOptions.parse(InfoOptions.pick(values)), request)
    elif command == "serve":
        run_serve(model, request, serve_options(values))
    elif command == "generate":
        output = OutputOptions.parse(OutputOptions.pick(values))
        if output.file_name:
            check_format(Path(output.file_name), None)
        with fast_imports():
            from impasto.cli.generate import run_generate

        with _sigterm_as_ctrl_c():
            run_generate(model, request, output)
    else:
        tuning = TuneOptions.parse(ranges)
        for steps in tuning.num_inference_steps or ():
            Request.parse({"num_inference_steps": steps})  # check its limits before torch is imported
        with fast_imports():
            from impasto.cli.tune import run_tune

        with _sigterm_as_ctrl_c():
            run_tune(model, request, tuning)


def _generate_batch(table: Path, values: dict[str, object]) -> None:
    flags = row_defaults(Request.pick(values))
    model, output = ModelOptions.parse(ModelOptions.pick(values)), OutputOptions.parse(OutputOptions.pick(values))
    if output.file_name:
        check_format(Path(output.file_name), None)
    configure_libraries()
    with fast_imports():
        from impasto.cli.batch import run_batch

    with _sigterm_as_ctrl_c():
        run_batch(model, table, flags, output)


def _print_notes(notes: Sequence[str]) -> None:
    for note in notes:
        print(f"impasto: note: {one_line(note, limit=1000)}", file=sys.stderr, flush=True)


def _describe(error: RequestError, fields: Sequence[str]) -> str:
    return f"{flag(error.field)}: {error.reason}" if error.field and error.field in fields else str(error)


def _fail(message: str, status: int, items: Sequence[str] = ()) -> int:
    lines = [one_line(text, limit=1000) for text in (message, *items)]
    print("impasto: error: " + "\n  ".join(lines), file=sys.stderr, flush=True)
    return status

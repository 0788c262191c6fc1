"""`impasto generate`, which runs one request and saves its outputs."""

import shlex
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice

from impasto.accelerators.forecast.plan import load_plans
from impasto.cli.flags import flag
from impasto.cli.terminal import Terminal, terminal
from impasto.engine.engine import Engine
from impasto.engine.open_model import open_model
from impasto.models import demo
from impasto.models.sampling.resolve import FROM_PIPELINE, ResolvedRequest
from impasto.options import ModelOptions, OutputOptions
from impasto.output_files import OutputFiles
from impasto.request import Request
from impasto.result import Result


def run_generate(model: ModelOptions, request: Request, output: OutputOptions) -> None:
    with terminal() as screen:
        outputs = len(request.prompts) * (request.num_outputs_per_prompt or 1)
        # A single output batches at most its two CFG calls, and a lower limit leaves less to compile.
        limit = min(model.batching_max_size, 2 if model.performance_mode == "speed" else 1)
        single = {"batching_max_size": limit} if outputs == 1 and not request.diffusers_kwargs else {}
        if request.cache_plan is not None:  # read once, as it may be a pipe
            request = request.but(cache_plan=load_plans(request.cache_plan))
        options = model.given() | single | {"cache_dit_config": request.cache_dit_config}
        processor = open_model(options, only_request=request)
        call = processor.admit(request.given())
        output_files = OutputFiles(output, call.request, call.saved_kind)
        metrics = []
        if note := _describe_defaults(call):
            screen.say(note)
        screen.loading(model, processor.choose_offload(call.request))
        load_started = time.perf_counter()
        with Engine(processor) as engine:
            if call.warnings:
                screen.warn(*call.warnings)
            if model.tiny_decoder and call.request.use_tiny_decoder is None:
                screen.warn("tiny_decoder: it decodes an output only with --use-tiny-decoder")
            started = time.perf_counter()
            for result in _results(engine, call, screen):
                duration = (time.perf_counter() - started) * 1000
                for files in output_files.save(result):
                    for file in files:
                        screen.result(str(file))
                screen.warn(*result.warnings)
                metrics.append(result.metrics)
            if len(call.request.outputs()) > 1:
                screen.warn(*(f"outputs were not batched: {reason}" for reason in engine.stats()["batch_obstacles"]))
        load_ms = (started - load_started) * 1000
        output_files.dump(metrics, duration, call.request.prompt, processor.checkpoint.served_name, load_ms)
        screen.say(_summary(metrics, duration, call.request.outputs()))


def _describe_defaults(call: ResolvedRequest) -> str | None:
    """Return a line that names the defaults taken from the checkpoint's preset, except for the demo model."""
    chosen = {name: source for name, source in call.sources.items() if source not in (FROM_PIPELINE, demo.SOURCE)}
    given = call.request.given()
    flags = [f"{flag(name)} {shlex.quote(str(given[name]))}" for name in chosen if name in given]
    others = [name for name in chosen if name not in given]
    return f"Using the defaults of {[*chosen.values()][-1]}: {', '.join(flags + others)}." if chosen else None


def _results(engine: Engine, call: ResolvedRequest, screen: Terminal) -> Iterator[Result]:
    """Run one job per output and yield the results in order, so that each is saved while later ones run."""
    outputs = call.request.outputs()
    jobs = (engine.submit_call(replace(call, request=single)) for single in outputs)
    in_flight = deque(islice(jobs, 2 * engine.processor.checkpoint.options.batching_max_size))
    for finished in range(len(outputs)):
        while not in_flight[0].wait(0.2):
            screen.progress("Generating", (finished + sum(job.progress.fraction for job in in_flight)) / len(outputs))
        in_flight.extend(islice(jobs, 1))
        yield in_flight.popleft().result()


def _summary(metrics: Sequence[Mapping[str, int]], duration: float, outputs: list[Request]) -> str:
    keys = ("denoiser_calls_computed", "denoiser_calls_total", "blocks_computed", "blocks_total")
    computed, total, blocks, all_blocks = (sum(m[key] for m in metrics) for key in keys)
    first, last = outputs[0].seed, outputs[-1].seed
    made = f"1 output, seed {first}," if len(outputs) == 1 else f"{len(outputs)} outputs, seeds {first} to {last},"
    work = f"{computed} of {total} denoiser calls and {blocks} of {all_blocks} blocks"
    return f"Made {made} in {duration / 1000:.2f} s with {work}."

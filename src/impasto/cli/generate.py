"""`impasto generate`."""

import shlex
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

from impasto.cli.flags import flag
from impasto.cli.terminal import Terminal, terminal
from impasto.engine.engine import Engine, open_model
from impasto.models import demo
from impasto.models.sampling.defaults import FROM_PIPELINE
from impasto.models.sampling.resolve import ResolvedRequest
from impasto.options import ModelOptions, OutputOptions
from impasto.output_files import OutputFiles
from impasto.request import Request
from impasto.result import Result


def run_generate(model: ModelOptions, request: Request, output: OutputOptions) -> None:
    with terminal() as screen:
        outputs = len(request.prompts) * (request.num_outputs_per_prompt or 1)
        most = min(model.batching_max_size, 2 if model.performance_mode == "speed" else 1)  # its two guidance calls
        alone = {"batching_max_size": most} if outputs == 1 and not request.diffusers_kwargs else {}  # less to compile
        processor = open_model(model.given() | alone | {"cache_dit_config": request.cache_dit_config})
        call = processor.admit(request.given())
        delivery = OutputFiles(output, call.request, call.signature.kind)
        metrics: list[dict[str, Any]] = []
        if told := _preset_values(call):
            screen.say(told)
        screen.loading(model, processor.choose_offload(call.request))
        load_started = time.perf_counter()
        with Engine(processor) as engine:
            if call.warnings:
                screen.warn(*call.warnings)
            started = time.perf_counter()
            for result in _results(engine, call, screen):
                duration = (time.perf_counter() - started) * 1000
                for files in delivery.save(result):
                    for file in files:
                        screen.result(str(file))
                screen.warn(*result.warnings)
                metrics.append(result.metrics)
            if len(call.request.outputs()) > 1:
                screen.warn(*(f"outputs took turns: {reason}" for reason in engine.stats()["batch_obstacles"]))
        load_ms = (started - load_started) * 1000
        delivery.dump(metrics, duration, call.request.prompt, processor.checkpoint.served_name, load_ms)
        screen.say(_summary(metrics, duration, call.request.outputs()))


def _preset_values(call: ResolvedRequest) -> str | None:
    """Says which defaults are the checkpoint's own, and why. The demo's are no news."""
    chosen = {name: source for name, source in call.sources.items() if source not in (FROM_PIPELINE, demo.SOURCE)}
    given = call.request.given()
    flags = [f"{flag(name)} {shlex.quote(str(given[name]))}" for name in chosen if name in given]
    others = [name for name in chosen if name not in given]
    return f"Using the defaults of {[*chosen.values()][-1]}: {', '.join(flags + others)}." if chosen else None


def _results(engine: Engine, call: ResolvedRequest, screen: Terminal) -> Iterator[Result]:
    """A job for each output, in order: each is on disk as soon as it is made, while the next ones run in batches."""
    outputs = call.request.outputs()
    jobs = (engine.submit_call(replace(call, request=single)) for single in outputs)
    ahead = deque(islice(jobs, 2 * engine.processor.checkpoint.options.batching_max_size))
    for finished in range(len(outputs)):
        while not ahead[0].wait(0.2):
            screen.progress("Generating", (finished + sum(job.progress.fraction for job in ahead)) / len(outputs))
        ahead.extend(islice(jobs, 1))
        yield ahead.popleft().result()


def _summary(metrics: list[dict[str, Any]], duration: float, outputs: list[Request]) -> str:
    keys = ("denoiser_calls_computed", "denoiser_calls_total", "blocks_computed", "blocks_total")
    computed, total, blocks, all_blocks = (sum(m[key] for m in metrics) for key in keys)
    first, last = outputs[0].seed, outputs[-1].seed
    made = f"1 output, seed {first}," if len(outputs) == 1 else f"{len(outputs)} outputs, seeds {first} to {last},"
    work = f"{computed} of {total} denoiser calls and {blocks} of {all_blocks} blocks"
    return f"Made {made} in {duration / 1000:.2f} s with {work}."

"""`impasto generate`."""

from dataclasses import replace
from typing import Any

from impasto.cli.terminal import terminal
from impasto.delivery import Delivery
from impasto.engine.engine import Engine, open_model
from impasto.options import ModelOptions, OutputOptions
from impasto.request import Request


def run_generate(model: ModelOptions, request: Request, output: OutputOptions) -> None:
    with terminal() as screen:
        admission = open_model(model.given() | {"cache_dit_config": request.cache_dit_config})
        call = admission.admit(request.given())
        outputs = call.request.outputs()
        delivery = Delivery(output, call.request, call.signature.kind)
        metrics: list[dict[str, Any]] = []
        with Engine(admission) as engine:
            if call.warnings:
                screen.warn(*call.warnings)
            # A job for each output: each is on disk as soon as it is made, while the next one runs.
            jobs = (engine.submit_call(replace(call, request=single)) for single in outputs)
            job = next(jobs, None)
            while job:
                while not job.wait(0.2):
                    screen.progress("Generating", (len(metrics) + job.progress.fraction) / len(outputs))
                result = job.result()
                job = next(jobs, None)
                for files in delivery.save(result):
                    for file in files:
                        screen.result(str(file))
                screen.warn(*result.warnings)
                metrics.append(result.metrics)
        delivery.dump(metrics, call.request.prompt, admission.checkpoint.served_name)
        screen.say(_summary(metrics, outputs))


def _summary(metrics: list[dict[str, Any]], outputs: list[Request]) -> str:
    keys = ("total_duration_ms", "denoiser_calls_computed", "denoiser_calls_total", "blocks_computed", "blocks_total")
    duration, computed, total, blocks, all_blocks = (sum(m[key] for m in metrics) for key in keys)
    first, last = outputs[0].seed, outputs[-1].seed
    made = f"1 output, seed {first}," if len(outputs) == 1 else f"{len(outputs)} outputs, seeds {first} to {last},"
    work = f"{computed} of {total} denoiser calls and {blocks} of {all_blocks} blocks"
    return f"Made {made} in {duration / 1000:.2f} s with {work}."

"""Runs the load test of `impasto bench serve`, and reports it under the keys that SGLang's bench_serving writes."""

import asyncio
import math
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import aclosing
from typing import Any

import numpy as np

from impasto.bench.client import Client, MediaRequest, Outcome
from impasto.bench.options import LoadTestOptions
from impasto.bench.report import markdown_table
from impasto.bench.workload import Workload, task_of

_PERCENTILES = (50, 90, 95, 99)
_PROGRESS_SECONDS = 10
_ERRORS_SHOWN = 5


async def run_load_test(options: LoadTestOptions, say: Callable[[str], None]) -> dict[str, Any]:
    """Return the results as JSON data. `say` is given lines of progress."""
    async with aclosing(Client(options)) as client:
        await client.wait_until_ready(say)
        card = next((card for card in await client.model_cards() if options.model in (None, card.get("id"))), {})
        model, task = options.model or card.get("id"), options.task or task_of(card)
        workload = Workload(options, model, task)
        for request in workload.warmups:
            if error := (await client.send(request)).error:
                say(f"A warm-up request failed: {error}")
        started = time.perf_counter()
        outcomes, waits = await _send_all(client, workload, options, say)
        duration = time.perf_counter() - started
    rate = None if options.request_rate == math.inf else options.request_rate
    settings = {"task": task, "model": model, "max_concurrency": options.max_concurrency, "request_rate": rate}
    settings["num_outputs_per_prompt"] = options.num_outputs_per_prompt or 1
    return settings | summarize_outcomes(outcomes, duration) | {"client_wait_max": max(waits) if rate else None}


async def _send_all(
    client: Client, workload: Workload, options: LoadTestOptions, say: Callable[[str], None]
) -> tuple[list[Outcome], list[float]]:
    """Return the outcomes, and the seconds for which each request was held back after its time of arrival."""
    slots = asyncio.Semaphore(options.max_concurrency)
    outcomes: list[Outcome] = []
    waits: list[float] = []
    started = said_at = time.perf_counter()

    async def send(request: MediaRequest) -> None:
        nonlocal said_at
        outcomes.append(await client.send(request))
        slots.release()
        if not options.disable_tqdm and time.perf_counter() - said_at > _PROGRESS_SECONDS:
            said_at = time.perf_counter()
            say(f"{len(outcomes)} of {options.num_prompts} requests have ended.")

    async with asyncio.TaskGroup() as tasks:
        for request, arrival in zip(workload.requests, workload.arrivals, strict=True):
            await asyncio.sleep(started + arrival - time.perf_counter())
            await slots.acquire()
            waits.append(max(0, time.perf_counter() - started - arrival))
            tasks.create_task(send(request))
    return outcomes, waits


def summarize_outcomes(outcomes: Sequence[Outcome], duration: float) -> dict[str, Any]:
    """A failed request adds to the duration, and to neither the throughput nor the latencies."""
    completed = [each for each in outcomes if each.error is None]
    outputs, latencies = sum(each.outputs for each in completed), [each.seconds for each in completed]
    peaks = [each.peak_memory_mb for each in completed if each.peak_memory_mb]
    return {
        "duration": duration,
        "completed_requests": len(completed),
        "completed_outputs": outputs,
        "failed_requests": len(outcomes) - len(completed),
        "errors": dict(Counter(each.error for each in outcomes if each.error).most_common()),
        "throughput_qps": len(completed) / duration,
        "output_throughput_ops": outputs / duration,
        **_statistics("latency", latencies),
        **{f"latency_p{p}": float(np.percentile(latencies, p)) if latencies else None for p in _PERCENTILES},
        **_statistics("peak_memory_mb", peaks),
    }


def _statistics(name: str, values: Sequence[float]) -> dict[str, float | None]:
    figures = (np.mean(values), np.median(values), np.max(values)) if values else (None,) * 3
    keys = (f"{name}_{statistic}" for statistic in ("mean", "median", "max"))
    return {key: None if figure is None else float(figure) for key, figure in zip(keys, figures, strict=True)}


def render_load_test(results: dict[str, Any]) -> Iterator[str]:
    """Yield the lines of the report."""
    rate = f"{results['request_rate']:g} a second" if results["request_rate"] else "all at once"
    model = f" with {results['model']}" if results["model"] else ""
    yield f"{results['task']}{model}; requests arrive {rate}, with at most {results['max_concurrency']} in flight\n"
    figures = [
        ("Completed requests", "completed_requests", "{}"),
        ("Failed requests", "failed_requests", "{}"),
        ("Duration", "duration", "{:.2f} s"),
        ("Requests a second", "throughput_qps", "{:.4g}"),
        ("Outputs a second", "output_throughput_ops", "{:.4g}"),
        *((f"Latency, {name}", f"latency_{name}", "{:.3f} s") for name in ("mean", "p50", "p90", "p95", "p99", "max")),
        ("Longest wait to be sent", "client_wait_max", "{:.3f} s"),
        ("Peak memory", "peak_memory_mb_max", "{:.0f} MiB"),
    ]
    rows = [(label, form.format(results[key])) for label, key, form in figures if results[key] is not None]
    yield from markdown_table(("Figure", "Value"), rows)
    if errors := [f"- {count} failed: {error}" for error, count in results["errors"].items()]:
        yield from ("", *errors[:_ERRORS_SHOWN])
    if len(errors) > _ERRORS_SHOWN:
        yield f"- and {len(errors) - _ERRORS_SHOWN} other errors"

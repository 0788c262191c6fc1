"""Stages and hooks for the tests. They run in other processes, and are controlled by their payloads and by files."""

import ctypes
import importlib
import itertools
import multiprocessing
import os
import random
import subprocess
import sys
import time
from pathlib import Path

from impasto import RequestError
from impasto.graph import stage


def wait(path):
    while not os.path.exists(path):
        time.sleep(0.005)


def note(path):
    with open(path, "a") as file:
        file.write(".")


def echo():
    return lambda payload: payload


def step(name, concurrency=1):
    """Make a stage that performs the actions in `payload[name]`, and appends its name to the payload's trail."""

    @stage(concurrency=concurrency)
    def run(payload, context):
        actions = payload.get(name, {})
        if "note" in actions:
            note(actions["note"])
        if "wait" in actions:
            while not os.path.exists(actions["wait"]) and not context.cancelled.wait(0.005):
                pass
        if "deaf" in actions:  # wait, ignoring a cancel
            wait(actions["deaf"])
        if "raise" in actions:
            errors = {"request": RequestError("is too high; lower it", "pitch"), "exit": SystemExit(3)}
            raise errors.get(actions["raise"], ZeroDivisionError("no luck"))
        if "import" in actions:
            importlib.import_module(actions["import"])
        if "odd" in actions:
            return {"deep": [object()]}
        if "child" in actions:
            subprocess.Popen([sys.executable, "-c", "import time; time.sleep(120)"])
        if "fork" in actions:
            child = multiprocessing.get_context("fork").Process(target=lambda: note(actions["fork"]) or time.sleep(120))
            child.start()
            wait(actions["fork"])
            child.terminate()
            child.join()
        if "hold_gil" in actions:
            ctypes.PyDLL(None).sleep(120)
            ctypes.PyDLL(None).sleep(120)  # a signal cuts the first short
        return payload | {"trail": [*payload.get("trail", []), name]}

    return run


def report(model_path, device, total_gpu_memory_fraction=None, **arguments):
    def run(payload, context):
        seen = {"model_path": model_path, "device": device, "fraction": total_gpu_memory_fraction, **arguments}
        torch = "torch" in sys.modules
        return {"args": seen, "env": dict(os.environ), "torch": torch, "id": context.request_id, "was": context.request}

    return run


def sized(size=1):
    return echo()


def address():
    """Make a stage that records the memory address of the payload's array."""
    return lambda payload: payload | {"at": [*payload.get("at", []), payload["array"].ctypes.data]}


def counter(concurrency=1):
    @stage(concurrency=concurrency)
    def run(payload):
        try:
            for number in range(payload["count"]) if "count" in payload else itertools.count():
                if "yields" in payload:
                    note(payload["yields"])
                yield number
                if "pause" in payload:
                    wait(payload["pause"])
            if "break" in payload:
                raise ValueError("the stream broke")
        finally:
            if "closed" in payload:
                note(payload["closed"])
        return payload

    return run


def doubler(concurrency=1):
    @stage(concurrency=concurrency)
    def run(payload, chunks, context):
        total = 0
        for chunk in chunks:
            total += chunk
            yield chunk * 2
        return {"total": total, "first": payload, "later": context.payload()}

    return run


class Batcher:
    @stage(batch=4)
    def __call__(self, payloads, context):
        for payload in payloads:
            if "note" in payload:
                note(payload["note"])
                wait(payload["wait"])
        if any("poison" in payload for payload in payloads):
            raise ValueError("poisoned")
        if any("short" in payload for payload in payloads):
            return []
        pairs = zip(payloads, context, strict=True)
        return [
            RequestError("is odd", "n") if "refuse" in payload else (payload["n"], len(payloads), each.request_id)
            for payload, each in pairs
        ]


class HugeStats:
    def __call__(self, payload):
        yield payload
        return payload

    def stats(self):
        return {"served": 2**64}


def fragile(flag):
    if Path(flag).exists():
        raise OSError("the weights\nare gone")
    return step("b")


def crashing():
    os._exit(7)


def not_a_stage():
    return 3


def gpu_user():
    import torch

    def run(payload):
        if "share" in payload:
            torch.empty(int(torch.cuda.mem_get_info()[1] * payload["share"]), dtype=torch.uint8, device="cuda")
        return {"tensor": payload["tensor"].cuda() * 2, "came_on": payload["tensor"].device.type}

    return run


def by_route(request_id, output):
    return output.get("route", ["left", "right"])


def by_wanted(request_id, source, payload):
    return payload.get("wanted")


def by_told(request_id, output):
    return output.get("told")


def by_terminals(request):
    return request.get("terminals")


def mark_left(payload):
    return payload | {"projected": True}


def merge(payloads):
    return {"merged": payloads}


def no_gpu_one(config, plan):
    if names := [process.name for process in plan.processes if 1 in process.gpus]:
        raise ValueError(f"{config.name} puts {names[0]} on GPU 1")


def erratic(name, concurrency, streams):
    """Make a stage that reads all, some or none of its chunks and yields a few, seeded by the request."""

    @stage(concurrency=concurrency)
    def run(payload, chunks, context):
        rng = random.Random(f"{context.request} {name}")
        for _ in itertools.islice(chunks, rng.choice([None, None, None, 0, 2])):
            if streams and rng.random() < 0.5:
                yield name
        yield from [name] * rng.choice([0, 1, 6]) * streams
        time.sleep(rng.choice([0, 0, 0.002]))
        return {"chance": rng.random()}

    return run


def by_chance(request_id, output):
    return None if output["chance"] < 0.8 else []


def first_to_come(request_id, source, payload):
    return source

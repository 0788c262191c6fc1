"""Tensor-parallel stages for the tests."""

import itertools
import os
import time

import torch
import torch.distributed as dist

from impasto import RequestError
from impasto.graph import stage


def everyone(number):
    """Each rank's number, by a collective that ends only if all ranks make it."""
    parts = [torch.zeros((), dtype=torch.float64) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, torch.tensor(float(number), dtype=torch.float64))
    return [part.item() for part in parts]


def whole_mlp():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(8, 12), torch.nn.GELU(), torch.nn.Linear(12, 4)).requires_grad_(False)


def mlp(tp_rank, tp_size, device):
    first, gelu, second = whole_mlp().to(device)
    up, bias = first.weight.chunk(tp_size)[tp_rank], first.bias.chunk(tp_size)[tp_rank]
    down = second.weight.chunk(tp_size, dim=1)[tp_rank]
    pids = [int(pid) for pid in everyone(os.getpid())]

    @stage(batch=4)
    def run(payloads, context):
        for payload in payloads:
            if tp_rank in payload.get("raise", []):
                raise RequestError("is too high; lower it", "pitch")
        y = gelu(torch.stack([payload["x"] for payload in payloads]).to(device) @ up.T + bias) @ down.T
        dist.all_reduce(y)
        marks = [everyone(each.request.get("mark", 0) + each.cancelled.is_set()) for each in context]
        if tp_rank == payloads[0].get("raise_late"):
            raise ValueError("too late")
        return [{"y": row + second.bias, "pids": pids, "marks": mark} for row, mark in zip(y, marks, strict=True)]

    return run


def merge(payloads):
    (payload,) = payloads.values()
    return {object()} if "odd" in payload else payload


def talker(tp_rank):
    closed = 0

    def run(payload, chunks, context):
        nonlocal closed
        try:
            for chunk in chunks:
                yield everyone(chunk + 100 * tp_rank)
            options = context.payload() or {}
            for number in itertools.count() if "endless" in options else ():
                yield everyone(number)
            if "spin" in options:
                yield "spinning"
                while not context.cancelled.is_set():
                    everyone(0)
                    time.sleep(0.003 * tp_rank)  # so that a cancel falls between the ranks' looks at it
            return {"count": everyone(options.get("count", -1)), "closed": everyone(closed)}
        except GeneratorExit:
            closed += 1
            raise

    return run


def picky(tp_rank):
    if tp_rank == 1:
        raise OSError("no such shard")
    dist.barrier()


def crowded():
    return stage(concurrency=2)(lambda payload: payload)

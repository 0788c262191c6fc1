"""A sender and a receiver stage for the relay contract tests. Each reports on its process when asked."""

import gc
import os
import resource
import socket

import numpy as np
import psutil

from impasto.graph import stage

import graph_stages

MB = 2**20


def noise(size, seed=0):
    return np.random.default_rng(seed).integers(0, 256, size, np.uint8)


def _resource_usage():
    gc.collect()
    process = psutil.Process()
    return {"fds": process.num_fds(), "threads": process.num_threads(), "memory": process.memory_info().rss}


def _accepts(host, port):
    with socket.socket() as probe:
        return probe.connect_ex((host, port)) == 0


def _network(other_address):
    """Report this process's sockets. `other_address` is one of its own, on an interface other than loopback."""
    sockets = psutil.Process().net_connections("inet")
    listening = [each.laddr for each in sockets if not each.raddr]
    if other_address:
        exposed = [port for _, port in listening if _accepts(other_address, port)]
    else:
        exposed = [port for host, port in listening if host != "127.0.0.1"]
    connections = [[each.laddr.port, each.raddr.port] for each in sockets if each.raddr]
    peers = [each.raddr.ip.removeprefix("::ffff:") for each in sockets if each.raddr]
    return {"listening": len(listening), "exposed": exposed, "connections": connections, "peers": peers}


def _report(name, payload):
    if "usage" in payload:
        return payload | {name: _resource_usage()}
    return payload | {name: _network(payload["network"])} if "network" in payload else payload


def sender():
    def run(payload):
        reused = np.zeros(payload.get("chunk_size", 0), np.uint8)
        for number in range(payload.get("chunks", 0)):
            reused[:] = number % 256
            if "yields" in payload:
                graph_stages.note(payload["yields"])
            yield reused
        if "zeros" in payload:
            return payload | {"data": np.zeros(payload["zeros"], np.uint8)}
        return _report("sender", payload)

    return run


def receiver():
    @stage(concurrency=2)
    def run(payload, chunks, context):
        gate = context.request.get("wait")
        while gate and not os.path.exists(gate) and not context.cancelled.wait(0.005):
            pass
        seen = {"seen": [[int(chunk.min()), int(chunk.max()), chunk.size] for chunk in list(chunks)]}
        payload = context.payload() or {}
        if "memory_limit" in payload:  # bytes beyond the current size, or None to lift the limit
            hard = resource.getrlimit(resource.RLIMIT_AS)[1]
            soft = payload["memory_limit"] and psutil.Process().memory_info().vms + payload["memory_limit"]
            resource.setrlimit(resource.RLIMIT_AS, (soft or hard, hard))
        if "zeros" in payload:
            return {"size": payload["data"].size}
        return _report("receiver", payload) | seen

    return run

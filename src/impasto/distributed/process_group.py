"""Joining torch.distributed's process group: NCCL on GPUs, and gloo on CPUs."""

import os
import socket
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed import FileStore, Store, TCPStore  # type: ignore[attr-defined]

from impasto.runtime.host import interface_of
from impasto.runtime.process import own_host, peer_launchers
from impasto.runtime.rank_group import Rendezvous

# Rank 0 notices a dead rank by itself, so this bounds only the wait for one that is loading or compiling.
_TIMEOUT = timedelta(hours=2)


def create_store(file: Path) -> tuple[Store, Rendezvous]:
    """Create rank 0's store, and return it with its address. It is in `file`, or on a cluster a TCP server."""
    if peer_launchers():
        return host_store(own_host())
    file.unlink(missing_ok=True)  # left by a group that died
    return open_store(str(file)), str(file)


def host_store(host: str) -> tuple[Store, tuple[str, int]]:
    """Start a TCP store on a free port of this one address. Given only a port, it would listen on every interface."""
    listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    port = listener.getsockname()[1]
    store = TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    return store, (host, port)


def open_store(rendezvous: Rendezvous) -> Store:
    return FileStore(rendezvous, -1) if isinstance(rendezvous, str) else TCPStore(*rendezvous)


def join_group(store: Store, rank: int, size: int, device: torch.device, host: str = "127.0.0.1") -> None:
    """Join the default process group, listening only on `host`: this machine's address as the other ranks know it."""
    listen_only_on(host)
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "cpu:gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=_TIMEOUT)


def leave_group(device: torch.device) -> None:
    """Leave the process group, whether or not the other ranks are alive. On a GPU, this ends any wait for them."""
    if dist.is_initialized():
        dist.distributed_c10d._abort_process_group() if device.type == "cuda" else dist.destroy_process_group()


def listen_only_on(host: str) -> None:
    """Pin gloo and NCCL to this address's interface. They would pick one by the hostname, even for local ranks."""
    with suppress(OSError):  # behind NAT, no interface has the address
        name = interface_of(host)
        os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
        os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={name}")

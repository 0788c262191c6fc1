"""Joining torch.distributed's process group: NCCL on GPUs, and gloo on CPUs."""

import os
import socket
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch

from impasto.runtime.network import interface_of

dist: Any = torch.distributed  # whose stores its types leave out

# A dead rank is noticed by whoever started it, so this bounds only the wait for one that loads or compiles.
PATIENCE = timedelta(hours=2)

Meeting = str | tuple[str, int]  # a file, or for ranks on several machines a host and port


def host_store(host: str) -> tuple[Any, tuple[str, int]]:
    # Given only a port, the store would listen on every interface.
    listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    port = listener.getsockname()[1]
    store = dist.TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    return store, (host, port)


def open_store(meeting: Meeting) -> Any:
    return dist.FileStore(meeting, -1) if isinstance(meeting, str) else dist.TCPStore(*meeting)


def join_group(store: Any, rank: int, size: int, device: torch.device, host: str = "127.0.0.1") -> None:
    """`host` is this machine's address as the other ranks know it. No other interface is listened on."""
    listen_only_on(host)
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "cpu:gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=PATIENCE)


def leave_group(device: torch.device) -> None:
    """Whether the others are alive or not. On a GPU, this also ends any wait for them."""
    if dist.is_initialized():
        dist.distributed_c10d._abort_process_group() if device.type == "cuda" else dist.destroy_process_group()


def listen_only_on(host: str) -> None:
    """Both libraries would otherwise pick an interface by the machine's name, even for ranks that are all here."""
    with suppress(OSError):  # an address that is translated on its way here
        name = interface_of(host)
        os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
        os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={name}")

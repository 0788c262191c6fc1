"""Joining torch.distributed's process group: NCCL on GPUs, and gloo on CPUs."""

import os
import socket
from datetime import timedelta
from typing import Any

import psutil
import torch
import torch.distributed as dist

# A dead rank is noticed by whoever started it, so this bounds only the wait for one that loads or compiles.
PATIENCE = timedelta(hours=2)


def join_group(store: Any, rank: int, size: int, device: torch.device, host: str = "127.0.0.1") -> None:
    """`host` is this machine's address as the other ranks know it. No other interface is listened on."""
    listen_only_on(host)
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "cpu:gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=PATIENCE)


def listen_only_on(host: str) -> None:
    """Both libraries would otherwise pick an interface by the machine's name, even for ranks that are all here."""
    for name, addresses in psutil.net_if_addrs().items():
        if any(a.address == host for a in addresses if a.family in (socket.AF_INET, socket.AF_INET6)):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={name}")

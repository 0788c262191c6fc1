"""Joining a Ray cluster that someone else runs. Ray is imported only once the address is known to answer."""

import logging
import os
import socket
import threading
from concurrent.futures import Future
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from impasto.errors import RequestError, one_line
from impasto.runtime import ipc
from impasto.utils.extras import cure_for

if TYPE_CHECKING:
    from impasto.runtime.ray.placement import Cluster

_FIELD = "ray_address"
_KNOCK = 3  # seconds
_PATIENCE = 20
_lock = threading.Lock()


def check_address(address: str) -> tuple[str, int] | None:
    """Its host and port, or None for `auto`. Nothing is imported or contacted."""
    if cure := cure_for("ray"):
        raise RequestError(f"Ray is not installed; {cure}", _FIELD)
    if address == "auto":
        return None
    try:
        parts = urlsplit(f"//{address}")
        if parts.hostname and parts.port and parts.netloc == address and "@" not in address:
            return parts.hostname, parts.port
    except ValueError:
        pass
    cure = "give the HOST:PORT that `ray start --head` prints, or auto"
    if "://" in address:
        raise RequestError(f"Ray Client addresses are not supported; run on a node of the cluster, and {cure}", _FIELD)
    raise RequestError(f"{address!r} is not an address; {cure}", _FIELD)


def connect(address: str) -> "Cluster":
    """A process has one connection, which it keeps until it exits. One that the host program made is used as it is."""
    if head := check_address(address):
        try:
            socket.create_connection(head, _KNOCK).close()
        except OSError as error:
            cause = error.strerror or one_line(error)
            raise RequestError(f"nothing answers at {address} ({cause}); start Ray there first", _FIELD) from error
    with _lock:
        _import_ray()
        import ray

        from impasto.runtime.ray.placement import Cluster

        if not ray.is_initialized():
            _join(address)
        elif head and not _is_same(head, joined := ray.get_runtime_context().gcs_address):
            raise RequestError(f"this process has joined the cluster at {joined}, and cannot join another", _FIELD)
        return Cluster()


def _import_ray() -> None:
    settings = {
        "RAY_ENABLE_AUTO_CONNECT": "0",  # or a call after the connection's end would start a cluster
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # or it would look for a route to a public name server
    }
    added = {name: value for name, value in settings.items() if name not in os.environ}
    os.environ.update(added)
    try:
        import ray  # noqa: F401
    finally:
        for name in added:
            del os.environ[name]


def _join(address: str) -> None:
    """On a thread, where Ray leaves SIGTERM alone, and where its minutes of retries need not be waited for."""
    import psutil
    import ray

    if not any(process.info["name"] == "raylet" for process in psutil.process_iter(["name"])):
        cure = "run `ray start --address HOST:PORT` here, with `--num-cpus 0` to keep work away"
        raise RequestError(f"this machine is not a node of a Ray cluster; {cure}", _FIELD)
    outcome: Future[object] = Future()

    def join() -> None:
        try:
            outcome.set_result(ray.init(address, log_to_driver=False, logging_level=logging.ERROR))
        except Exception as error:
            outcome.set_exception(error)

    ipc.spawn("ray-join", join).join(_PATIENCE)
    if not outcome.done():
        cure = "check that it is the head's own port, and that this machine is one of its nodes"
        raise RequestError(f"{address} did not let this process join in {_PATIENCE} s; {cure}", _FIELD)
    if error := outcome.exception():
        raise RequestError(f"cannot join the cluster at {address}: {one_line(error)}", _FIELD) from error


def _is_same(head: tuple[str, int], joined: str) -> bool:
    """One head has many names, so it is told from another by its port and by what the names resolve to."""
    other = urlsplit(f"//{joined}")
    ours, theirs = ({found[4][0] for found in socket.getaddrinfo(host, None)} for host in (head[0], other.hostname))
    return head[1] == other.port and bool(ours & theirs or ours & {"127.0.0.1", "::1"})

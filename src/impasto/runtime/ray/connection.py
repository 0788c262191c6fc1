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
from impasto.utils.extras import install_hint

if TYPE_CHECKING:
    from impasto.runtime.ray.placement import Cluster

_FIELD = "ray_address"
_CONNECT_TIMEOUT = 3  # seconds
_JOIN_TIMEOUT = 20
_lock = threading.Lock()


def check_address(address: str) -> tuple[str, int] | None:
    """Validate an address without importing or contacting Ray. Return its host and port, or None for `auto`."""
    if remedy := install_hint("ray"):
        raise RequestError(f"Ray is not installed; {remedy}", _FIELD)
    if address == "auto":
        return None
    try:
        parts = urlsplit(f"//{address}")
        if parts.hostname and parts.port and parts.netloc == address and "@" not in address:
            return parts.hostname, parts.port
    except ValueError:
        pass
    remedy = "give the HOST:PORT that `ray start --head` prints, or auto"
    if "://" in address:
        raise RequestError(
            f"Ray Client addresses are not supported; run on a node of the cluster, and {remedy}", _FIELD
        )
    raise RequestError(f"{address!r} is not an address; {remedy}", _FIELD)


def connect(address: str) -> "Cluster":
    """Join the cluster until this process exits. If the host program has joined it already, use that connection."""
    if head := check_address(address):
        try:
            socket.create_connection(head, _CONNECT_TIMEOUT).close()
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
    """Call `ray.init` on a thread: there it leaves SIGTERM alone, and its minutes of retries can be abandoned."""
    import psutil
    import ray

    if not any(process.info["name"] == "raylet" for process in psutil.process_iter(["name"])):
        remedy = "run `ray start --address HOST:PORT` here, with `--num-cpus 0` to keep work away"
        raise RequestError(f"this machine is not a node of a Ray cluster; {remedy}", _FIELD)
    outcome: Future[object] = Future()

    def join() -> None:
        try:
            outcome.set_result(ray.init(address, log_to_driver=False, logging_level=logging.ERROR))
        except Exception as error:
            outcome.set_exception(error)

    ipc.spawn("ray-join", join).join(_JOIN_TIMEOUT)
    if not outcome.done():
        remedy = "check that it is the head's own port, and that this machine is one of its nodes"
        raise RequestError(f"{address} did not let this process join in {_JOIN_TIMEOUT} s; {remedy}", _FIELD)
    if error := outcome.exception():
        raise RequestError(f"cannot join the cluster at {address}: {one_line(error)}", _FIELD) from error


def _is_same(head: tuple[str, int], joined: str) -> bool:
    """Return whether two addresses name one head node, judging by their ports and what their hosts resolve to."""
    other = urlsplit(f"//{joined}")
    ours, theirs = ({found[4][0] for found in socket.getaddrinfo(host, None)} for host in (head[0], other.hostname))
    return head[1] == other.port and bool(ours & theirs or ours & {"127.0.0.1", "::1"})

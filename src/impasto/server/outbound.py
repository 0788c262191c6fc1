"""Requests that the server makes to URLs that a client gave, which must be on hosts that the operator allows."""

import asyncio
import functools
import socket
import ssl
import threading
from collections.abc import Collection
from concurrent.futures import Future
from typing import Any

import httpx


class LookupLoop(asyncio.SelectorEventLoop):
    """An event loop that keeps name lookups out of its default executor, which uploads and downloads need.

    A lookup cannot be cancelled, and the executor's threads are joined at exit. So each runs on a daemon thread, and
    callers share the one that is under way, which bounds the threads by the number of allowed hosts.
    """

    def __init__(self) -> None:
        super().__init__()
        self._lookups: dict[tuple[Any, ...], Future[Any]] = {}

    async def getaddrinfo(
        self, host: Any, port: Any, *, family: int = 0, type: int = 0, proto: int = 0, flags: int = 0
    ) -> Any:
        query = host, port, family, type, proto, flags
        if (lookup := self._lookups.get(query)) is None or lookup.done():
            lookup = Future()
            lookup.set_running_or_notify_cancel()  # so that a caller that gives up does not cancel it for the others
            threading.Thread(target=_look_up, args=(query, lookup), name="impasto-lookup", daemon=True).start()
            self._lookups[query] = lookup
        return await asyncio.wrap_future(lookup)


def _look_up(query: tuple[Any, ...], lookup: Future[Any]) -> None:
    try:
        lookup.set_result(socket.getaddrinfo(*query))
    except Exception as error:
        lookup.set_exception(error)


def is_allowed(url: httpx.URL, hosts: Collection[str]) -> bool:
    """Return whether a URL is http(s) and on one of `hosts`. A host without a port allows only the scheme's own."""
    host = f"[{url.host}]" if ":" in url.host else url.host
    spellings = {f"{host}:{url.port}"} if url.port else {host, f"{host}:{443 if url.scheme == 'https' else 80}"}
    return url.scheme in ("http", "https") and url.port != 0 and not spellings.isdisjoint(hosts)


def outbound_client() -> httpx.AsyncClient:
    """Return a client that follows no redirect and uses no proxy. The caller bounds its time."""
    headers = {"Accept-Encoding": "identity"}  # not compressed, so that the bytes counted are the bytes held
    return httpx.AsyncClient(verify=_certificates(), trust_env=False, timeout=None, headers=headers)


@functools.cache
def _certificates() -> ssl.SSLContext:
    return httpx.create_ssl_context()

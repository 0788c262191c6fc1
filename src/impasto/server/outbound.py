"""Requests that the server makes to URLs that a client gave, which must be on hosts that the operator allows."""

import functools
import ssl
from collections.abc import Collection

import httpx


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

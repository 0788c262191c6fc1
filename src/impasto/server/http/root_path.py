"""Serving under the path prefix that a proxy gives the server."""

from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from impasto.server.http.context import context


class StripRootPath:
    """Removes the prefix from a request's path, unless the proxy has, so that all else sees one path for a route."""

    def __init__(self, app: ASGIApp, root_path: str) -> None:
        self._app = app
        self._root_path = root_path

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if is_under(scope["path"], self._root_path):
            scope["path"] = scope["path"].removeprefix(self._root_path) or "/"
        await self._app(scope, receive, send)


def is_under(path: str, prefix: str) -> bool:
    return f"{path}/".startswith(f"{prefix}/")


def public_url(request: Request, path: str) -> str:
    """Return the URL at which the client of `request` reaches one of the server's paths."""
    return str(request.base_url).rstrip("/") + context(request).options.root_path + path

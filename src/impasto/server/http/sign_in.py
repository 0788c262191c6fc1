"""Signing in and out in a browser, which asks for the API key as a Basic password and then remembers it."""

import base64
from pathlib import Path

from starlette.datastructures import Headers
from starlette.responses import HTMLResponse

from impasto.server.errors import ApiError

SIGN_OUT = "/playground/sign-out"
OPEN_PATHS = (SIGN_OUT, "/playground/page.css", "/playground/icon.svg")  # all that a browser may fetch with no key
_NOBODY = "Basic " + base64.b64encode(b"signed-out:-").decode()  # as session.js sends it
_SIGN_IN = (Path(__file__).parents[1] / "playground" / "sign-in.html").read_text(encoding="utf-8")


def under_root_path(page: str, root_path: str) -> str:
    """Add the prefix to a page's links. Relative links would be wrong at the root path with no slash after it."""
    return page.replace('="/', f'="{root_path}/')


def wants_page(path: str, headers: Headers) -> bool:
    """The header alone cannot tell, since Java's HttpURLConnection asks for HTML first unless told otherwise."""
    return path in ("/", "/docs") and headers.get("accept", "").startswith("text/html")


def sign_in_page(error: ApiError, root_path: str) -> HTMLResponse:
    """Return a 401 as the page that a browser shows when its user dismisses the sign-in dialog."""
    return HTMLResponse(under_root_path(_SIGN_IN, root_path), error.status, error.headers())


def require_nobody(headers: Headers) -> None:
    """Refuse all credentials but a placeholder. A browser forgets a password only when another takes its place."""
    if headers.get("authorization") != _NOBODY:
        raise ApiError(401, "invalid_api_key", "this route is for the playground's Sign out button")

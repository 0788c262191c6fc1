"""The middleware that every request passes through."""

import base64
import ipaddress
import time
from contextlib import suppress
from email.utils import formatdate
from urllib.parse import quote

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from impasto.server.errors import ApiError, explain
from impasto.server.http.connections import CONNECTION, REFUSALS
from impasto.server.http.metrics import MODEL_LABEL, ServerMetrics
from impasto.server.http.sign_in import OPEN_PATHS, sign_in_page, wants_page
from impasto.server.keys import CALLER, Caller, Keys, current_owner
from impasto.server.logs import log
from impasto.server.options import ServeOptions
from impasto.server.upload_budget import UploadBudget

_CONTENT_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; font-src 'self'; connect-src 'self' blob: data:; "
    "img-src 'self' blob: data:; media-src 'self' blob: data:; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'"
)
_HEADERS = [(b"content-security-policy", _CONTENT_POLICY.encode()), (b"x-content-type-options", b"nosniff")]
_MONITORING = ("/health", "/metrics")
_CLIENT_LEFT = 499  # the status that nginx logs for this


def error_response(error: ApiError) -> JSONResponse:
    return JSONResponse({"error": error.body()}, error.status, error.headers())


class Guard:
    """Checks the API key, the origin and the body size, adds security headers, and logs and counts each reply."""

    def __init__(
        self,
        app: ASGIApp,
        options: ServeOptions,
        keys: Keys,
        metrics: ServerMetrics,
        uploads: UploadBudget,
        loopback: bool,
    ) -> None:
        self._app = app
        self._options = options
        self._keys = keys
        self._metrics = metrics
        self._uploads = uploads
        self._loopback = loopback

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started, status, size = time.monotonic(), _CLIENT_LEFT, 0

        async def receive_limited() -> Message:
            nonlocal size
            message = await receive()
            if message["type"] == "http.request":
                _check_refusal(scope)
                self._check_size(size := size + len(message["body"]))
                self._uploads.add(upload, len(message["body"]), message["more_body"])
            return message

        async def send_with_headers(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [*message["headers"], *_HEADERS, (b"date", formatdate(usegmt=True).encode())]
            await send(message)

        try:
            if scope["path"] not in ("/health", *OPEN_PATHS):
                headers = Headers(scope=scope)
                scope[CALLER] = caller = self._authenticate(scope["method"], headers)
                current_owner.set(caller.name)
                self._check_size(int(headers.get("content-length", 0)))
            if scope["path"] not in _MONITORING:
                _check_refusal(scope)
            with self._uploads.request(scope[CONNECTION]) as upload:
                await self._app(scope, receive_limited, send_with_headers)
        except ClientDisconnect:
            pass
        except Exception as error:
            if status != _CLIENT_LEFT:
                raise
            await self._refusal(explain(error), scope)(scope, receive, send_with_headers)
        finally:
            self._record(scope, status, time.monotonic() - started)

    def _authenticate(self, method: str, headers: Headers) -> Caller:
        scheme, _, credentials = headers.get("authorization", "").partition(" ")
        scheme = scheme.lower()
        holder = self._keys.find(_password(scheme, credentials.strip()))
        if not (caller := holder or self._keys.anonymous):
            raise ApiError(401, "invalid_api_key", "the API key is missing or wrong; send Authorization: Bearer KEY")
        # DNS rebinding: a site can point its own name at 127.0.0.1, and its pages then count as this server's own.
        if not holder and self._loopback and not _is_local(headers.get("host", "localhost")):
            raise ApiError(403, "unknown_host", "this server answers to localhost only; for other names set --api-key")
        # A browser adds a remembered Basic password to any site's request, but never a Bearer key.
        trusted = scheme == "bearer" if holder else headers.get("origin") in self._options.allowed_origins
        if method not in ("GET", "HEAD") and not trusted and _from_another_site(headers):
            remedy = "send the key as Authorization: Bearer KEY" if holder else "add its origin to --allowed-origins"
            raise ApiError(403, "cross_origin", f"a page of another origin may not call this server; {remedy}")
        return caller

    def _refusal(self, error: ApiError, scope: Scope) -> Response:
        if error.status == 401 and wants_page(scope["path"], Headers(scope=scope)):
            return sign_in_page(error, self._options.root_path)
        return error_response(error)

    def _check_size(self, size: int) -> None:
        if size > self._options.body_bytes:
            message = f"the body is over the limit of {self._options.max_body_mb:g} MB; send less"
            raise ApiError(413, "body_too_large", message)

    def _record(self, scope: Scope, status: int, seconds: float) -> None:
        model = scope.get(MODEL_LABEL)
        self._metrics.count_reply(getattr(scope.get("route"), "path", "none"), status, model)
        is_asset = scope["path"].startswith("/playground/") and status < 400  # dozens at each visit
        if scope["path"] not in _MONITORING and not is_asset:
            about = f" model={model}" if model else ""
            about += f" key={name}" if (name := scope.get(CALLER, Caller()).name) else ""
            about += f" user={scope['impasto.user']!r}" if "impasto.user" in scope else ""
            log.info("%s %s %d %.0f ms%s", scope["method"], quote(scope["path"][:200]), status, seconds * 1000, about)


def _check_refusal(scope: Scope) -> None:
    if refusals := scope[REFUSALS]:
        raise ApiError.from_event(refusals[0])


def _password(scheme: str, credentials: str) -> bytes:
    if scheme == "basic":
        with suppress(ValueError):
            return base64.b64decode(credentials).partition(b":")[2]
    return credentials.encode() if scheme == "bearer" else b""


def _is_local(host: str) -> bool:
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0].lower()
    with suppress(ValueError):
        return ipaddress.ip_address(name).is_loopback
    return name == "localhost" or name.endswith(".localhost")


def _from_another_site(headers: Headers) -> bool:
    if site := headers.get("sec-fetch-site"):
        return site not in ("same-origin", "none")
    return "origin" in headers and headers["origin"].partition("://")[2] != headers.get("host")

"""A client of an OpenAI-style image or video server, which times one request and never retries."""

import asyncio
import json
import mimetypes
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import httpx

from impasto.bench.options import LoadTestOptions
from impasto.errors import ImpastoError, RequestError, one_line

_FAILED_STATUSES = (None, "failed", "cancelled", "canceled", "expired")


@dataclass(frozen=True)
class MediaRequest:
    """One request: its body's fields, and the name and contents of its input image, if it has one."""

    is_video: bool
    fields: dict[str, Any]
    image: tuple[str, bytes] | None = None


@dataclass(frozen=True)
class Outcome:
    """How a request ended. It has either outputs or an error."""

    seconds: float
    outputs: int = 0
    peak_memory_mb: float | None = None
    error: str | None = None


class _BadReplyError(Exception):
    """The server answered, but not with what was asked for."""


class Client:
    """Sends any number of requests at once, each on a connection of its own that is kept alive."""

    def __init__(self, options: LoadTestOptions) -> None:
        self._options = options
        self._tls = httpx.create_ssl_context()
        # An httpx client scans all its connections for each request, which would limit the load that can be made.
        self._idle = [self._connect()]

    async def wait_until_ready(self, say: Callable[[str], None]) -> None:
        """Wait for /health to give anything but a server error. A server without that route gives 404."""
        url, deadline, has_waited = self._options.url, time.monotonic() + self._options.ready_timeout, False
        while True:
            try:
                if (status := (await self._idle[0].get("/health", timeout=10)).status_code) < 500:
                    return
                cause = f"HTTP {status}"
            except httpx.HTTPError as error:
                cause = one_line(error)
            if time.monotonic() >= deadline:
                raise ImpastoError(f"{url} is not ready ({cause}); start the server, or check the address")
            if not has_waited:
                say(f"Waiting for {url} ({cause}).")
            has_waited = True
            await asyncio.sleep(1)

    async def model_cards(self) -> list[dict[str, Any]]:
        """Return the entries of /v1/models, or none if the server does not list its models."""
        try:
            cards = _json(await self._idle[0].get("/v1/models", timeout=60)).get("data")
        except (httpx.HTTPError, _BadReplyError):
            return []
        return [card for card in cards if isinstance(card, dict)] if isinstance(cards, list) else []

    async def send(self, request: MediaRequest) -> Outcome:
        http, started = self._idle.pop() if self._idle else self._connect(), time.perf_counter()
        try:
            async with asyncio.timeout(self._options.timeout):
                reply, outputs = await (self._video if request.is_video else self._images)(http, request)
            peak = reply.get("peak_memory_mb")
            return Outcome(time.perf_counter() - started, outputs, peak if isinstance(peak, int | float) else None)
        except TimeoutError:
            error = f"not finished after {self._options.timeout:g} s"
        except _BadReplyError as bad:
            error = one_line(bad)
        except (httpx.HTTPError, httpx.InvalidURL) as broken:
            error = f"{type(broken).__name__}: {one_line(broken)}"
        finally:
            self._idle.append(http)
        return Outcome(time.perf_counter() - started, error=error)

    async def aclose(self) -> None:
        for http in self._idle:
            await http.aclose()

    def _connect(self) -> httpx.AsyncClient:
        url, key = self._options.url, self._options.api_key
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        try:
            if not 0 <= (port := httpx.URL(url).port or 0) <= 65535:
                raise httpx.InvalidURL(f"there is no port {port}")
            # With no proxy from the environment, which would be measured too.
            return httpx.AsyncClient(base_url=url, headers=headers, timeout=None, verify=self._tls, trust_env=False)
        except httpx.InvalidURL as error:
            raise RequestError(f"{url} is not an address ({one_line(error)}); correct it") from error

    async def _images(self, http: httpx.AsyncClient, request: MediaRequest) -> tuple[dict[str, Any], int]:
        if request.image:
            reply = _json(await http.post("/v1/images/edits", files=_form(request, "image")))
        else:
            reply = _json(await http.post("/v1/images/generations", json=request.fields))
        entries = reply["data"] if isinstance(reply.get("data"), list) else []
        count = sum(isinstance(entry, dict) and bool(entry.get("b64_json") or entry.get("url")) for entry in entries)
        if not count or (isinstance(asked := request.fields["n"], int) and count < asked):
            raise _BadReplyError(f"the reply has {count} of {request.fields['n']} images")
        return reply, count

    async def _video(self, http: httpx.AsyncClient, request: MediaRequest) -> tuple[dict[str, Any], int]:
        job = _json(await http.post("/v1/videos", files=_form(request, "input_reference")))
        path = f"/v1/videos/{job.get('id')}"
        while (status := job.get("status")) != "completed":
            if status in _FAILED_STATUSES:
                cause = "the reply has no job status" if status is None else f"the job's status is {status}"
                raise _BadReplyError(f"{cause}: {message}" if (message := _message(job)) else cause)
            await asyncio.sleep(self._options.poll_interval)
            job = _json(await http.get(path))
        return job, count if isinstance(count := job.get("num_outputs"), int) else 1


def _form(request: MediaRequest, image_field: str) -> dict[str, Any]:
    """Return a multipart body, which is how OpenAI's SDK sends edits and videos."""
    form: dict[str, Any] = {k: (None, v if isinstance(v, str) else json.dumps(v)) for k, v in request.fields.items()}
    if request.image:
        form[image_field] = (*request.image, mimetypes.guess_type(request.image[0])[0])
    return form


def _json(response: httpx.Response) -> dict[str, Any]:
    try:
        body = response.json()
    except ValueError:
        body = None
    if not (response.is_success and isinstance(body, dict)):
        raise _BadReplyError(f"HTTP {response.status_code}: {_message(body) or response.text[:200]}")
    return body


def _message(body: object) -> object:
    """Return the message of an error in OpenAI's form, if the body has one."""
    error = body.get("error") if isinstance(body, dict) else None
    return error.get("message") if isinstance(error, dict) else error

"""Sends the signed webhooks of ended jobs from the store's outbox, as the Standard Webhooks specification describes."""

import asyncio
import sqlite3
import ssl
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from datetime import UTC, datetime
from email.utils import mktime_tz, parsedate_tz

import httpx
import msgspec
import standardwebhooks
from msgspec.structs import replace
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from impasto.errors import RequestError
from impasto.server.jobs.deliveries import Delivery
from impasto.server.jobs.retry import until_stored
from impasto.server.jobs.store import AsyncJobStore
from impasto.server.logs import log
from impasto.server.outbound import is_allowed, outbound_client
from impasto.version import __version__

_TIMEOUT = 15  # seconds for a whole attempt
_FIRST_DELAY, _GROWTH, _MAX_DELAY = 1, 4, 3600  # of the seconds between attempts
_PER_RECEIVER = 4  # attempts at once, so that a slow receiver holds few sockets and delays only its own deliveries
_LAST_CHANCE = 1  # seconds at shutdown, for the webhooks of the jobs that have just been drained
_REREAD_DELAY = 5  # seconds, after a failure to read the outbox
_GONE = 410  # the status with which a receiver asks for no more attempts


class WebhookSender(Collector):
    """Delivers each webhook at least once, or gives up `retry_hours` after its job's end. It also has the metrics."""

    def __init__(
        self,
        storage: AsyncJobStore,
        hosts: Collection[str],
        secret_of: Callable[[str], str | None],
        retry_hours: float,
    ) -> None:
        """`secret_of` gives the signing secret for a job's owner."""
        self._storage = storage
        self._hosts = hosts
        self._secret_of = secret_of
        self._retry_seconds = retry_hours * 3600
        self._sending: dict[asyncio.Task[None], Delivery] = {}
        self._pending = 0
        self._attempts = dict.fromkeys(("delivered", "retried", "failed"), 0)

    def check(self, url: str, owner: str) -> None:
        """Refuse a URL to which this server would not send the owner's webhook."""
        try:
            is_permitted = is_allowed(httpx.URL(url), self._hosts)
        except (httpx.InvalidURL, UnicodeError):
            raise RequestError("is not a valid URL; write https://HOST/PATH", "webhook_url") from None
        if not is_permitted:
            cause = "is not an http(s) URL on a host that this server sends webhooks to"
            raise RequestError(f"{cause}; ask the operator for --allowed-webhook-hosts", "webhook_url")
        if not self._secret_of(owner):
            raise RequestError("needs a signing secret, and this key has none; ask the operator", "webhook_url")

    async def run(self) -> None:
        """Send deliveries as they fall due, until cancelled. Those that are cut short stay in the outbox."""
        changed = self._storage.outbox_changed
        try:
            while True:
                changed.clear()
                delay = await self._start_due()
                with suppress(TimeoutError):
                    async with asyncio.timeout(delay):
                        await changed.wait()
        finally:
            with suppress(TimeoutError):
                async with asyncio.timeout(_LAST_CHANCE):
                    await self._start_due()
                    await asyncio.gather(*self._sending, return_exceptions=True)
            for task in self._sending:
                task.cancel()

    def collect(self) -> Iterator[Metric]:
        yield GaugeMetricFamily("impasto_webhooks_pending", "Webhooks of ended jobs yet to be delivered", self._pending)
        attempts = CounterMetricFamily("impasto_webhook_attempts", "Attempts to send a webhook", labels=["outcome"])
        for outcome, count in self._attempts.items():
            attempts.add_metric([outcome], count)
        yield attempts

    async def _start_due(self) -> float | None:
        """Start the attempts that are due and have room. Return the seconds until another is due, if one will be."""
        # Before the read, so that an attempt that ends during it is not made again from its old row.
        self._sending = {task: delivery for task, delivery in self._sending.items() if not task.done()}
        try:
            deliveries, self._pending = await self._storage.call(self._storage.store.outbox.earliest, _PER_RECEIVER)
        except (sqlite3.Error, msgspec.DecodeError) as error:
            log.error("The webhooks that are due cannot be read: %s", error)
            return _REREAD_DELAY
        now, begun = time.time(), {delivery.job for delivery in self._sending.values()}
        busy = Counter(delivery.receiver for delivery in self._sending.values())
        for delivery in deliveries:
            if delivery.due_at <= now and delivery.job not in begun and busy[delivery.receiver] < _PER_RECEIVER:
                busy[delivery.receiver] += 1
                self._sending[task := asyncio.create_task(self._attempt(delivery))] = delivery
                task.add_done_callback(lambda _: self._storage.outbox_changed.set())
        return min((delivery.due_at - now for delivery in deliveries if delivery.due_at > now), default=None)

    async def _attempt(self, delivery: Delivery) -> None:
        """Send a delivery once, and store what came of it."""
        status, asked_delay = None, 0.0
        try:
            reply = await self._post(delivery)
            status, asked_delay = reply.status_code, _retry_after(reply)
            problem = None if httpx.codes.is_success(status) else f"the receiver answered {status}"
        except RequestError as error:  # it is retried, since the operator may restart with the flags that it needs
            problem = str(error)
        except TimeoutError:
            problem = f"the receiver did not answer within {_TIMEOUT} s"
        except Exception as error:
            problem = _connection_problem(error)
        webhook = replace(delivery.webhook, attempts=delivery.webhook.attempts + 1, last_error=problem)
        now, deadline = time.time(), delivery.ended_at + self._retry_seconds
        if problem is None:
            webhook = replace(webhook, status="delivered")
        elif status == _GONE or now >= deadline:
            webhook = replace(webhook, status="failed")
            log.warning("Gave up the webhook of %s to %s: %s", delivery.job, delivery.host, problem)
        else:
            log.info("The webhook of %s to %s will be retried: %s", delivery.job, delivery.host, problem)
        delay = max(retry_delay(webhook.attempts), asked_delay)
        updated = replace(delivery, webhook=webhook, due_at=min(now + delay, deadline))
        await until_stored(delivery.job, lambda: self._storage.call(self._storage.store.update_delivery, updated))
        self._attempts["retried" if webhook.status == "pending" else webhook.status] += 1

    async def _post(self, delivery: Delivery) -> httpx.Response:
        """Return the receiver's reply, whose body is never read."""
        self.check(delivery.webhook.url, delivery.owner)
        id = f"evt_{delivery.job.partition('_')[2]}"  # the same at each attempt, so that a receiver can drop repeats
        event = {"id": id, "object": "event", "type": delivery.event_type, "created_at": int(delivery.ended_at)}
        body, now = msgspec.json.encode(event | {"data": {"id": delivery.job}}).decode(), datetime.now(UTC)
        headers = {
            "Content-Type": "application/json",
            "User-Agent": f"Impasto/{__version__}",
            "webhook-id": id,
            "webhook-timestamp": str(int(now.timestamp())),
            "webhook-signature": standardwebhooks.Webhook(self._secret_of(delivery.owner) or "").sign(id, now, body),
        }
        async with (
            asyncio.timeout(_TIMEOUT),
            outbound_client() as client,
            client.stream("POST", delivery.webhook.url, content=body, headers=headers) as reply,
        ):
            return reply


def retry_delay(attempts: int) -> float:
    """Return the seconds to wait after this many failed attempts."""
    return float(min(_FIRST_DELAY * _GROWTH ** (attempts - 1), _MAX_DELAY))


def _retry_after(reply: httpx.Response) -> float:
    """Return the seconds that a reply's Retry-After asks for, as a number or a date, or 0 if it has neither."""
    text = reply.headers.get("Retry-After", "")
    if text.isdecimal():
        return float(text)
    with suppress(ValueError, OverflowError):
        if date := parsedate_tz(text):
            return mktime_tz(date) - time.time()
    return 0


def _connection_problem(error: Exception) -> str:
    """Describe a failed attempt without the error's own text, which may quote the URL or the reply."""
    cause: BaseException | None = error
    while cause:
        if isinstance(cause, ssl.SSLCertVerificationError):
            return f"the receiver's certificate is not trusted ({cause.verify_message})"
        cause = cause.__cause__ or cause.__context__
    return f"the receiver cannot be reached ({type(error).__name__})"

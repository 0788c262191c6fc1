"""Signed webhooks, sent to receivers on loopback."""

import asyncio
import base64
import json
import time
from contextlib import closing
from email.utils import formatdate
from types import SimpleNamespace

import openai
import pytest
import standardwebhooks
from msgspec.structs import replace
from webhook_receiver import SECRET, self_signed, webhook_receiver

from impasto.server.errors import StorageError
from impasto.server.jobs import webhooks
from impasto.server.jobs.record import Record, Webhook
from impasto.server.jobs.store import AsyncJobStore, JobStore
from impasto.server.protocol import JobSpec, Outcome, Output

import tiny
from echo_server import SYNC, create, echo_server, status, worker_of
from helpers import error_line
from serving import PATIENCE, data_url, ended, refusal, wait_for

OTHER_SECRET = "whsec_" + base64.b64encode(bytes(32)).decode()


@pytest.fixture
def receiver():
    with webhook_receiver() as receiver:
        yield receiver


@pytest.fixture
def other():
    with webhook_receiver() as receiver:
        yield receiver


def allowing(*receivers):
    return "--webhook-secret", SECRET, "--allowed-webhook-hosts", *(receiver.host for receiver in receivers)


def event_of(call, secret=SECRET):
    return standardwebhooks.Webhook(secret).verify(call.body, call.headers)


def webhook_of(server, job, **wanted):
    """Wait until a job's webhook has these values, and return it."""
    return wait_for(lambda: wanted.items() <= (state := ended(server, job)["webhook"]).items() and state, wanted)


def test_each_end_of_a_job_is_signed_for_both_libraries(tmp_path, receiver):
    flags = ["--allowed-webhook-hosts", receiver.host, "--allowed-origins", "*", "--log-level", "debug"]
    server = echo_server(tmp_path, *flags, key="k")  # both flags need a secret, which here is in the environment
    server.env["IMPASTO_WEBHOOK_SECRET"] = SECRET
    url = f"{receiver.url}/hook?token=private"
    with server:
        deleted = create(server, "hold", webhook_url=url)
        assert deleted["webhook"] == {"url": url, "status": "pending", "attempts": 0, "last_error": None}
        server.http.delete(f"/v1/videos/{deleted['id']}").raise_for_status()
        for task, route in (("video", "/v1/videos"), ("image", "/v1/images/jobs")):
            for prompt, end in (("a", "completed"), ("crash", "failed")):
                job = server.ready().http.post(route, json={"prompt": prompt, "webhook_url": url}).json()
                assert webhook_of(server, job, status="delivered")["attempts"] == 1
                job, call = ended(server, job), receiver.calls[-1]
                assert (job["status"], job["request"]["prompt"], call.path) == (end, prompt, "/hook?token=private")
                assert event_of(call) == {
                    "id": call.headers["webhook-id"],
                    "object": "event",
                    "type": f"{task}.{end}",
                    "created_at": job["completed_at"],
                    "data": {"id": job["id"]},
                }
                event = server.client.webhooks.unwrap(call.body, call.headers, secret=SECRET)
                assert (event.type, event.data.id) == (f"{task}.{end}", job["id"])
                with pytest.raises(openai.InvalidWebhookSignatureError):
                    server.client.webhooks.unwrap(call.body, call.headers, secret=OTHER_SECRET)
        assert job["error"]["code"] == "worker_died"
        assert len({call.headers["webhook-id"] for call in receiver.calls}) == len(receiver.calls) == 4
        wait_for(lambda: server.metric("webhook_attempts_total", outcome="delivered") == 4)
        server.ready()
        shown = [server.log, server.http.get("/v1/models").text, str(server.worker.environ())]
        assert not any(text in each for each in shown for text in (SECRET[6:], "token=private"))


def test_only_allowed_hosts_are_accepted_and_called(echo, receiver, other):
    server = echo(*allowing(receiver)).start().ready()
    port = other.host.split(":")[1]
    urls = [other.url, f"http://{receiver.host}@{other.host}/", f"http://localhost:{port}", f"ftp://{receiver.host}"]
    for url in [*urls, "", receiver.host, "http://[", f"{receiver.url}/a\nb", f"{receiver.url}/{'a' * 2048}"]:
        for route in ("/v1/videos", "/v1/images/jobs"):
            assert refusal(server.http.post(route, json={"prompt": "a", "webhook_url": url}))["param"] == "webhook_url"
            assert not server.http.get(route).json()["data"]
    for route, instead in ((SYNC, "/v1/videos"), ("/v1/images/generations", "/v1/images/jobs")):
        error = refusal(server.http.post(route, json={"prompt": "a", "webhook_url": receiver.url}))
        assert error["param"] == "webhook_url" and error["message"].endswith(instead)

    receiver.answers["/"] = lambda reply: reply.write(f"HTTP/1.1 307 Moved\r\nLocation: {other.url}\r\n\r\n".encode())
    job = create(server, "a", webhook_url=receiver.url)
    webhook_of(server, job, status="pending", last_error="the receiver answered 307")
    server.stop()
    calls = len(receiver.calls)
    without = echo().start().ready()
    wait_for(lambda: "--allowed-webhook-hosts" in webhook_of(without, job, status="pending")["last_error"])
    assert len(receiver.calls) == calls and not other.calls


def test_a_password_may_hold_what_other_url_parsers_refuse(echo, receiver):
    server = echo(*allowing(receiver)).start().ready()
    for password in ("a[b", "a\N{ACCOUNT OF}b"):
        webhook_of(
            server, create(server, "a", webhook_url=f"http://ops:{password}@{receiver.host}"), status="delivered"
        )
        assert base64.b64decode(receiver.calls[-1].headers["Authorization"].split()[1]).decode() == f"ops:{password}"


def test_an_https_receiver_is_called_once_its_certificate_is_trusted(echo, tmp_path):
    certificate, key = self_signed(tmp_path)
    with webhook_receiver(certificate, key) as receiver:
        server = echo(*allowing(receiver)).start().ready()
        job = create(server, "a", webhook_url=receiver.url)
        error = wait_for(lambda: ended(server, job)["webhook"]["last_error"])
        assert "certificate is not trusted (self" in error and not receiver.calls
        server.stop()
        server.env["SSL_CERT_FILE"] = str(certificate)
        webhook_of(server.start().ready(), job, status="delivered")
        assert event_of(receiver.calls[0])["data"] == {"id": job["id"]}


# Stands in for a resolver that never answers for one name, and notes each time that it is asked.
HUNG_LOOKUPS = """
import os, runpy, socket, threading

def getaddrinfo(host, *arguments, real=socket.getaddrinfo, **options):
    if host in ("localhost", b"localhost"):  # the receiver gets the usual time from its second attempt on
        webhooks._TIMEOUT = usual
    if host not in ("hung.invalid", b"hung.invalid"):
        return real(host, *arguments, **options)
    with open(os.environ["MARKS"] + "/lookups", "a") as file:
        file.write("x")
    threading.Event().wait()

socket.getaddrinfo = getaddrinfo
from impasto.server.jobs import webhooks
usual, webhooks._TIMEOUT, webhooks._FIRST_DELAY = webhooks._TIMEOUT, 0.02, 0
runpy.run_module("echo_service", run_name="__main__")
"""


def test_a_lookup_that_hangs_holds_up_no_upload_and_no_shutdown(echo, receiver, tmp_path):
    by_name = receiver.host.replace("127.0.0.1", "localhost")
    server = echo(*allowing(receiver), "hung.invalid", by_name)
    server.command[1:3] = "-c", HUNG_LOOKUPS
    job = create(server.start().ready(), "a", webhook_url="http://hung.invalid")
    wait_for(lambda: ended(server, job)["webhook"]["attempts"] > 32, "more attempts than asyncio ever has threads")
    assert (tmp_path / "lookups").read_text() == "x"
    upload = create(server, "b", input_reference=data_url(tiny.GRADIENT), webhook_url=f"http://{by_name}")
    webhook_of(server, upload, status="delivered")
    server.process.terminate()
    assert server.process.wait(PATIENCE) == 0 and "Traceback" not in server.log


@pytest.mark.long
def test_a_delivery_outlives_kills_and_its_job(echo, receiver, tmp_path):
    receiver.answers["/"] = 503
    server = echo(*allowing(receiver), "--retention-hours", 1e-6).start().ready()
    job = create(server, "hold", webhook_url=receiver.url)
    worker_of(tmp_path, "hold")
    server.stop()
    (tmp_path / "free hold").touch()
    server.start().ready()
    wait_for(lambda: receiver.calls and status(server, job) == "gone" and server.metric("webhooks_pending") == 1)
    receiver.answers["/"] = lambda reply: receiver.closed.wait()
    calls = len(receiver.calls)
    wait_for(lambda: len(receiver.calls) > calls, "an attempt to kill the server in")
    server.stop()
    receiver.answers["/"] = 200
    server.start().ready()
    wait_for(lambda: server.metric("webhook_attempts_total", outcome="delivered") == 1)
    wait_for(lambda: server.metric("webhooks_pending") == 0)
    first, *repeats = map(event_of, receiver.calls)
    assert first["data"] == {"id": job["id"]} and repeats == [first] * (calls + 1)


@pytest.mark.long
def test_a_silent_receiver_holds_up_no_other_and_no_shutdown(echo, receiver, other, tmp_path):
    receiver.answers["/"] = lambda reply: receiver.closed.wait()
    server = echo(*allowing(receiver, other)).start().ready()
    stuck = [ended(server, create(server, "a", webhook_url=receiver.url)) for _ in range(6)]
    webhook_of(server, create(server, "b", webhook_url=other.url), status="delivered")
    drained = create(server, "hold", webhook_url=other.url)
    worker_of(tmp_path, "hold")
    server.process.terminate()
    wait_for(lambda: "Stopping" in server.log)
    (tmp_path / "free hold").touch()
    assert server.process.wait(PATIENCE) == 0 and "Traceback" not in server.log
    assert len(receiver.calls) == 4 and event_of(other.calls[-1])["data"] == {"id": drained["id"]}
    receiver.answers.clear()
    server.start().ready()
    # An attempt that had been waited for until its timeout would have been counted.
    assert [webhook_of(server, job, status="delivered")["attempts"] for job in stuck] == [1] * 6


def test_a_named_key_signs_with_its_own_secret(echo, receiver, tmp_path):
    keys = {"design": {"key": "d", "webhook_secret_env": "DESIGN_SECRET"}, "ops": "o"}
    (file := tmp_path / "keys.json").write_text(json.dumps({"keys": keys}))
    server = echo("--api-keys", file, "--allowed-webhook-hosts", receiver.host)
    server.env["DESIGN_SECRET"] = OTHER_SECRET
    server.http.headers["Authorization"] = "Bearer o"
    reply = server.start().ready().http.post("/v1/videos", json={"prompt": "a", "webhook_url": receiver.url})
    assert "secret" in refusal(reply)["message"] and "DESIGN_SECRET" not in server.worker.environ()
    server.stop()
    server.start("--webhook-secret", SECRET).ready()
    for key, secret in (("o", SECRET), ("d", OTHER_SECRET)):
        server.http.headers["Authorization"] = f"Bearer {key}"
        webhook_of(server, job := create(server, "a", webhook_url=receiver.url), status="delivered")
        assert event_of(receiver.calls[-1], secret)["data"] == {"id": job["id"]}
    assert "design" not in str(ended(server, job)) + str(receiver.calls[-1])


@pytest.mark.parametrize("secret", [None, "a-long-password-of-letters-and-more", "whsec_c2hvcnQ=", SECRET.rstrip("=")])
def test_a_secret_that_is_missing_or_malformed_is_refused_unquoted(cli, receiver, secret):
    flags = ["--webhook-secret", secret] if secret else []
    line = error_line(cli("serve", "demo", "--allowed-webhook-hosts", receiver.host, *flags))
    assert "--webhook-secret" in line and str(secret) not in line


JOB = Record(id=f"video_{'1' * 32}", model="m", created_at=1, listed=True)
OUTCOME = Outcome([Output("mp4", b"clip", {})], {})


def deliver(folder, receiver, retry_hours, until=lambda webhook: webhook.status != "pending", clock=time.time):
    """End a job and run a sender `until` its webhook is in some state. Return that, and the deliveries left."""

    async def main():
        job = replace(JOB, webhook=Webhook(receiver.url))
        with closing(AsyncJobStore(JobStore(folder), 1, 1)) as storage:
            storage.store.add(job, JobSpec("video", {}))
            await storage.save(replace(job, outcome=OUTCOME, ended_at=clock()))
            sender = webhooks.WebhookSender(storage, [receiver.host], lambda _: SECRET, retry_hours)
            task = asyncio.create_task(sender.run())
            async with asyncio.timeout(PATIENCE):
                while not until(webhook := (await storage.call(storage.store.get, job.id)).webhook):
                    await asyncio.sleep(0.01)
            task.cancel()
            await asyncio.wait([task])
            return webhook, storage.store.outbox.earliest(1)[0]

    return asyncio.run(main())


def without_end(start, piece, pause):
    def answer(reply):
        reply.write(start)
        while True:
            reply.write(piece)
            time.sleep(pause)

    return answer


@pytest.mark.parametrize(
    ("answer", "retry_hours", "state", "error"),
    [
        (410, 1, "failed", "answered 410"),
        (without_end(b"HTTP/1.1 200 OK\r\n\r\n", bytes(2**16), 0), 0, "delivered", "None"),
        (without_end(b"HTTP/1.1 200 OK\r\nX: ", b"x", 0.05), 0, "failed", "did not answer within"),
        (without_end(b"HTTP/1.1 200 OK\r\nX: ", b"x" * 2**16, 0), 0, "failed", "cannot be reached"),
    ],
    ids=["gone", "an endless body", "a trickle of headers", "a flood of headers"],
)
def test_one_attempt_ends_whatever_the_reply(tmp_path, receiver, monkeypatch, answer, retry_hours, state, error):
    if "within" in error:  # the other replies must end by themselves, however slow the machine is
        monkeypatch.setattr(webhooks, "_TIMEOUT", 2)
    receiver.answers["/"] = answer
    webhook, left = deliver(tmp_path, receiver, retry_hours)
    assert (webhook.status, webhook.attempts, left) == (state, 1, []) and error in str(webhook.last_error)


def test_retries_back_off_and_end(tmp_path, receiver, monkeypatch):
    def has_ended(webhook):
        """Move the clock on a second for each stored attempt, so that the time which they take does not count."""
        nonlocal now
        now = 100 + webhook.attempts
        return webhook.status != "pending"

    now = 100
    monkeypatch.setattr(webhooks, "time", clock := SimpleNamespace(time=lambda: now))
    assert [webhooks.retry_delay(count) for count in (1, 2, 3, 6, 7, 10**4)] == [1, 4, 16, 1024, 3600, 3600]
    receiver.answers["/"] = 500
    webhook, left = deliver(tmp_path, receiver, 2 / 3600, has_ended, clock.time)
    assert (webhook.status, left) == ("failed", []) and webhook.attempts == len(receiver.calls) == 3


@pytest.mark.parametrize(
    ("header", "delay"),
    [
        (lambda: "600", 600),
        (lambda: formatdate(time.time() + 900, usegmt=True), 900),
        (lambda: "9" * 5000, 3600),  # the last attempt is at the deadline
        (lambda: "0", 100),
        (lambda: "soon", 100),
        (lambda: "1 Jan 99999999999 00:00 GMT", 100),
    ],
)
def test_retry_after_can_only_put_off_the_next_attempt(tmp_path, receiver, monkeypatch, header, delay):
    monkeypatch.setattr(webhooks, "_FIRST_DELAY", 100)
    receiver.answers["/"] = lambda reply: reply.write(f"HTTP/1.1 429 Busy\r\nRetry-After: {header()}\r\n\r\n".encode())
    began = time.time()
    webhook, (delivery,) = deliver(tmp_path, receiver, 1, until=lambda webhook: webhook.attempts)
    assert webhook.last_error == "the receiver answered 429"
    assert began - 1 <= delivery.due_at - delay <= time.time()


def test_a_job_ends_only_together_with_its_delivery(tmp_path, receiver):
    job = replace(JOB, webhook=Webhook(receiver.url))
    with closing(JobStore(tmp_path)) as store:
        store.add(job, JobSpec("video", {}))
        store._db.execute("CREATE TEMP TRIGGER full BEFORE INSERT ON outbox BEGIN SELECT RAISE(ABORT, 'full'); END")
        with pytest.raises(StorageError):
            store.save(replace(job, outcome=OUTCOME, ended_at=2))
        assert len(store.unfinished()) == 1
    with closing(JobStore(tmp_path)) as store:  # which finds the job's files, as after a kill before its row
        (delivery,), _ = store.outbox.earliest(9)
        assert (delivery.job, delivery.event_type, store.unfinished()) == (job.id, "video.completed", [])

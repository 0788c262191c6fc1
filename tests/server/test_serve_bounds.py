"""Idle, slow and stalled clients hold a bounded share of a server, for a bounded time."""

import base64
import json
import platform
import re
import shutil
import subprocess
import sys
import time
from contextlib import ExitStack, suppress

import firehose_graph
import psutil
import pytest
from PIL import Image
from sockets import connect, head, post, refusal_on, reply_on

from echo_server import SYNC, completes, create, echo_server, workers_of
from graph_server import GraphServer
from serving import PATIENCE, Server, data_url, finished, refusal, wait_for
from web_site import web_site

MB = 2**20
LONG = {"prompt": "x" * 50_000, "num_frames": 200}  # a reply of 10 MB, which is more than the kernel buffers
APP = "https://app.example"
H2C = ("Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c", "HTTP2-Settings: AAMAAABk")
HEALTH = b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"


@pytest.fixture
def keep():
    with ExitStack() as stack:
        yield stack.enter_context


@pytest.fixture(scope="module")
def site():
    with web_site({"/file": bytes(7 * MB)}) as site:
        yield site


@pytest.fixture(scope="module")
def patient(tmp_path_factory, site):
    """A server with little room and 256 descriptors, whose deadlines never pass."""
    room = ("--max-body-mb", 8, "--max-upload-mb", 16, "--max-unsent-mb", 16, "--allowed-media-domains", site.host)
    flags = ("--receive-timeout", 900, "--send-timeout", 900, "--max-decoded-mb", 1, "--allowed-origins", APP)
    server = echo_server(tmp_path_factory.mktemp("patient"), *room, *flags)
    server.command = ["sh", "-c", 'ulimit -n 256; exec "$@"', "sh", *server.command]
    with server:
        yield server


@pytest.fixture(scope="module")
def hasty(tmp_path_factory):
    flags = ("--receive-timeout", 1.5, "--send-timeout", 1.5, "--root-path", "/media", "--allowed-origins", APP)
    with echo_server(tmp_path_factory.mktemp("hasty"), *flags) as server:
        yield server


def settles(server, metric, value=0):
    wait_for(lambda: server.metric(metric) == value, f"{metric} to be {value}")


def dropped(server, reason):
    return server.metric("clients_dropped_total", reason=reason)


def test_idle_and_trickling_sockets_give_way_to_clients_and_jobs(patient, keep):
    marks = patient.state_dir.parent
    job = create(patient, "hold stored")
    waiting = keep(connect(patient, post(SYNC, {"prompt": "hold awaited"})))
    workers_of(marks, "hold awaited")
    starts = [b"", b"GET /hea", head(SYNC, 1000) + b"{"]
    crowd = [keep(connect(patient, starts[n % 3])) for n in range(400)]
    assert reply_on(keep(connect(patient, HEALTH))).status == 200
    assert reply_on(keep(connect(patient, post(SYNC, {"prompt": "a"})))).read() == b"a 0;"
    assert patient.metric("connections") <= patient.metric("max_connections") < 128
    assert [refusal_on(sock) for sock in crowd[:3]] == [(503, "too_many_connections")] * 3
    (marks / "free hold stored").touch()
    (marks / "free hold awaited").touch()
    assert completes(patient, job)
    assert reply_on(waiting).read() == b"hold awaited 0;"
    assert "Too many open files" not in patient.log


def test_health_answers_while_every_other_connection_waits_for_a_job(patient, keep):
    limit = int(patient.metric("max_connections"))
    for count in range(1, limit - limit // 8 + 1):
        keep(connect(patient, post(SYNC, {"prompt": "hold busy"})))
        workers_of(patient.state_dir.parent, "hold busy", count)
    assert refusal_on(keep(connect(patient, post(SYNC, {"prompt": "a"})))) == (503, "too_many_connections")
    assert reply_on(keep(connect(patient, HEALTH))).status == 200


def test_downloads_that_have_stalled_give_way_to_a_new_request(tmp_path, keep):
    with echo_server(tmp_path, "--max-connections", 8, "--send-timeout", 900) as server:
        job = finished(server, create(server, **LONG)["id"])
        download = f"GET /v1/videos/{job['id']}/content HTTP/1.1\r\nHost: localhost\r\n\r\n".encode()
        replies = [reply_on(keep(connect(server, download, buffer=2**12))) for _ in range(6)]
        assert {reply.status for reply in replies} == {200}

        def is_served():
            assert len(replies[0].read(2**12)) == 2**12  # this one keeps up
            return server.http.post(SYNC, json={"prompt": "a"}).status_code == 200

        wait_for(is_served)
        assert dropped(server, "limit") == 1
        assert replies[0].read().endswith(b" %d;" % job["seed"])


def test_more_connections_than_descriptors_allow_are_refused_at_the_start(tmp_path):
    server = echo_server(tmp_path, "--max-connections", 200)
    command = ["sh", "-c", 'ulimit -n 256; exec "$@"', "sh", *server.command]
    ended = subprocess.run(command, env=server.env, capture_output=True, text=True, timeout=180)
    assert ended.returncode and "--max-connections" in ended.stderr and "256 open files" in ended.stderr


def test_a_request_that_stalls_or_trickles_gets_408(hasty, keep):
    silent, headers = keep(connect(hasty)), keep(connect(hasty, b"GET /health HTTP/1.1\r\nA: "))
    stalled = keep(connect(hasty, head(SYNC, 9 * MB) + bytes(8 * MB)))  # a fast start earns it no time
    trickling = keep(connect(hasty, head(f"/media{SYNC}")))

    def trickle():
        trickling.sendall(b"1\r\n \r\n")
        with suppress(OSError):
            headers.sendall(b"a")
        return dropped(hasty, "receive_timeout") >= 4

    wait_for(trickle)
    assert [refusal_on(sock) for sock in (headers, stalled, trickling)] == [(408, "request_timeout")] * 3
    assert silent.recv(1) == stalled.recv(1) == b""
    settles(hasty, "upload_bytes")


def test_an_upload_a_job_and_a_download_may_each_outlast_the_timeouts(hasty, keep):
    marks = hasty.state_dir.parent
    waiting = keep(connect(hasty, post(SYNC, {"prompt": "hold long"})))
    download = reply_on(keep(connect(hasty, post(SYNC, LONG), buffer=2**14)))
    request, upload, received = post(SYNC, {"prompt": "a"}, size=MB), keep(connect(hasty)), 0
    for start in range(0, len(request), 2**14):  # 3 s, in which the download frees too little to wake the server
        upload.sendall(request[start : start + 2**14])
        received += len(download.read(2**13))
        time.sleep(0.05)
    assert reply_on(upload).read() == b"a 0;"
    assert received + len(download.read()) == 200 * 50_003
    (marks / "free hold long").touch()
    assert reply_on(waiting).read() == b"hold long 0;"


def test_a_client_that_stops_reading_is_dropped(hasty, keep):
    job = create(hasty, **LONG)
    wait_for(lambda: hasty.http.get(f"/v1/videos/{job['id']}").json()["status"] == "completed")
    before = dropped(hasty, "send_timeout")
    keep(connect(hasty, post(SYNC, LONG)))
    keep(connect(hasty, f"GET /v1/videos/{job['id']}/content HTTP/1.1\r\nHost: localhost\r\n\r\n".encode()))
    wait_for(lambda: dropped(hasty, "send_timeout") == before + 2)
    assert hasty.metric("unsent_bytes") == 0


def test_unread_replies_share_one_limit(patient, keep):
    for _ in range(8):
        keep(connect(patient, post(SYNC, LONG)))
    wait_for(lambda: dropped(patient, "unsent") >= 5 and 0 < patient.metric("unsent_bytes") <= 16 * MB)
    assert len(patient.http.post(SYNC, json=LONG).content) == 200 * 50_003


def test_endless_headers_and_pipelines_are_cut_off(patient, keep):
    assert reply_on(keep(connect(patient, b"GET /health HTTP/1.1\r\nA: " + b"a" * 2**16))).status == 431
    sock = keep(connect(patient, post(SYNC, {"prompt": "hold first"})))
    workers_of(patient.state_dir.parent, "hold first")
    sock.sendall(HEALTH * 100)
    assert sock.recv(1) == b""
    patient.idle()


def test_one_connection_serves_a_refusal_an_expectation_and_a_pipeline(patient, keep):
    sock = keep(connect(patient, post(SYNC, {"prompt": "a"}, size=9 * MB)))
    assert b"body_too_large" in reply_on(sock).read()
    sock.sendall(head(SYNC, MB, "Expect: 100-continue"))
    assert sock.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
    sock.sendall(b'{"prompt": "b"}'.ljust(MB) + post(SYNC, {"prompt": "c"}, size=MB))
    sock.sendall(post(SYNC, {"prompt": "d"}, "Connection: close"))
    with sock.makefile("rb") as replies:
        assert re.findall(rb"\r\n\r\n(\w) 0;", replies.read()) == [b"b", b"c", b"d"]


def test_an_offer_to_upgrade_is_ignored(patient, keep):
    sock = keep(connect(patient, post(SYNC, {"prompt": "a"}, *H2C)))
    assert reply_on(sock).read() == b"a 0;"
    sock.sendall(head(SYNC, MB, *H2C, "Expect: 100-continue"))
    assert sock.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
    chunked = head(SYNC, None, *H2C) + b'f\r\n{"prompt": "c"}\r\n0\r\n\r\n'
    closing = post(SYNC, {"prompt": "e"}, "Connection: close, upgrade", "Upgrade: websocket")
    sock.sendall(b'{"prompt": "b"}'.ljust(MB) + chunked + post(SYNC, {"prompt": "d"}) + closing)
    with sock.makefile("rb") as replies:
        assert re.findall(rb"\r\n\r\n(\w) 0;", replies.read()) == [b"b", b"c", b"d", b"e"]
    assert reply_on(keep(connect(patient, b"CONNECT /health HTTP/1.1\r\n\r\n"))).status == 400


def test_curl_offers_http2_and_is_served_twice_on_one_connection(patient):
    if not shutil.which("curl") or b"HTTP2" not in subprocess.check_output(["curl", "--version"]):
        pytest.skip("needs a curl with HTTP/2")
    flags = ["-qs", "--http2", "--noproxy", "*", "-d", '{"prompt": "a"}', "-w", "%{num_connects} "]
    replies = subprocess.check_output(["curl", *flags, *[patient.url + SYNC] * 2], timeout=PATIENCE)
    assert replies == b"a 0;1 a 0;0 "


def test_only_an_allowed_origin_can_read_why_it_was_dropped(patient, hasty, keep):
    starts = [f"GET /health HTTP/1.1\r\nOrigin: {origin}\r\nA: ".encode() for origin in (APP, f"{APP}.other")]
    late = [keep(connect(hasty, start)) for start in starts]
    crowded = [keep(connect(patient, start)) for start in starts]
    assert reply_on(keep(connect(patient, HEALTH))).status == 200  # by now the server has read both
    for _ in range(128):
        keep(connect(patient))
    for status, socks in ((408, late), (503, crowded)):
        allowed, other = map(reply_on, socks)
        assert (allowed.status, allowed.headers["Access-Control-Allow-Origin"]) == (status, APP)
        assert allowed.headers["Access-Control-Expose-Headers"] == "*"  # for Retry-After
        assert (other.status, other.headers["Access-Control-Allow-Origin"]) == (status, None)


def test_a_stream_opens_while_its_files_wait_for_room(patient, keep):
    def edit(prompt, image):
        body = {"prompt": prompt, "images": [image], "stream": True, "progress": True}
        return reply_on(keep(connect(patient, post("/v1/images/edits", body))))

    image = data_url(Image.effect_noise((512, 512), 50))  # once decoded, it takes all the room
    damaged = image[:1022]
    assert edit("decoded", damaged).status == 400
    assert edit("hold decoded", image).status == 200
    assert edit("wrong", image).status == 400
    sound, unsound = edit("decoded", image), edit("decoded", damaged)
    assert (sound.status, unsound.status, patient.metric("undecoded_jobs")) == (200, 200, 2)
    (patient.state_dir.parent / "free hold decoded").touch()
    assert b"event: image_edit.completed" in sound.read()
    assert json.loads(unsound.read().rpartition(b"data: ")[2])["error"]["code"] == "invalid_value"


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="other allocators are left to themselves")
def test_memory_returns_after_large_uploads(tmp_path):
    url = "data:;base64," + base64.b64encode(b"\x93NUMPY".ljust(15 * MB)).decode()
    with echo_server(tmp_path) as server:
        process = psutil.Process(server.process.pid)
        assert completes(server, create(server, "a"))
        settles(server, "upload_bytes")
        before = process.memory_info().rss

        def returns(after):
            wait_for(lambda: process.memory_info().rss < before + 8 * MB, f"the memory of {after} to return")

        for size in (24 * MB, 20 * MB, 20 * MB):
            with connect(server, head(SYNC, 60 * MB) + bytes(size)):
                settles(server, "upload_bytes", size)
        returns("stalled uploads")
        assert server.http.post(SYNC, json={"prompt": "a", "input_reference": url}).status_code == 400
        returns("a refused request")
        streamed = {"prompt": "hold", "stream": True, "progress": True, "diffusers_kwargs": {"latents": url}}
        with connect(server, post("/v1/images/generations", streamed)) as sock, reply_on(sock) as reply:
            assert reply.status == 200
        returns("a stream whose client has left")
        assert completes(server, create(server, "a", diffusers_kwargs={"latents": url}))
        returns("a stored job")


def test_a_declared_length_takes_no_room_and_a_stalled_upload_gives_way(patient, keep):
    for _ in range(10):
        keep(connect(patient, head(SYNC, 8 * MB)))
    chunked = keep(connect(patient, head(SYNC) + b"%x\r\n" % (7 * MB) + bytes(6 * MB)))
    settles(patient, "upload_bytes", 6 * MB)
    keep(connect(patient, head(SYNC, 8 * MB) + bytes(7 * MB)))
    settles(patient, "upload_bytes", 13 * MB)
    assert patient.http.post(SYNC, content=b'{"prompt": "a"}'.ljust(2 * MB)).text == "a 0;"
    wait_for(lambda: patient.http.post(SYNC, content=b'{"prompt": "a"}'.ljust(6 * MB)).status_code == 200)
    assert refusal_on(chunked) == (408, "request_timeout")
    assert patient.metric("upload_bytes") == 7 * MB


def test_queued_jobs_keep_their_room_until_they_end(patient, site, keep):
    settles(patient, "upload_bytes")
    tensor = b"\x93NUMPY".ljust(6 * MB)
    stored = patient.http.post("/v1/videos", data={"prompt": "hold a"}, files={"diffusers_kwargs[latents]": tensor})
    awaited = keep(connect(patient, post(SYNC, {"prompt": "hold b"}, size=6 * MB)))
    workers_of(patient.state_dir.parent, "hold b")
    # This client reads nothing until it has sent everything, and has asked for the connection to be closed.
    late = keep(connect(patient, post(SYNC, {"prompt": "a"}, "Connection: close", size=8 * MB)))
    assert refusal_on(late) == (429, "uploads_full")
    assert late.recv(1) == b""
    fetching = patient.http.post(SYNC, json={"prompt": "a", "input_reference": f"{site.url}/file"})
    assert refusal(fetching, 429)["code"] == "uploads_full"
    assert patient.http.post(SYNC, json={"prompt": "a"}).text == "a 0;"
    awaited.close()
    patient.http.delete(f"/v1/videos/{stored.json()['id']}")
    settles(patient, "upload_bytes")


def test_a_stream_that_is_not_read_ends_its_job_and_no_other(tmp_path, keep):
    shutil.copy(firehose_graph.__file__, tmp_path)
    stages = [{"name": "pour", "factory": "firehose_graph.pour", "terminal": True}]
    (file := tmp_path / "graph.yaml").write_text(json.dumps({"stages": stages}))
    with Server(tmp_path, "--graph", file, "--max-unsent-mb", 64, device=None) as server:
        endless = {"input": {"count": sys.maxsize, "size": 2**16}, "stream": True}
        stalled = reply_on(keep(connect(server, post("/v1/graph/run", endless))))
        other = server.http.post("/v1/graph/run", json={"input": {"count": 20, "size": 10}, "stream": True})
        assert other.text.count("event: graph.chunk") == 20 and "graph.completed" in other.text
        settles(server, "queue_jobs")
        settles(server, "graph_stage_running")
        assert server.metric("unsent_bytes") < MB
        assert json.loads(stalled.read().rpartition(b"data: ")[2])["error"]["code"] == "slow_reader"


def test_audio_is_kept_for_a_client_that_is_far_behind(tmp_path, keep):
    with GraphServer(tmp_path, "--max-unsent-mb", 1) as server:
        body = {"input": "a " * 500, "voice": "default", "speed": 0.25, "response_format": "pcm"}
        body["stream_format"] = "audio"
        reply = reply_on(keep(connect(server, post("/v1/audio/speech", body))))
        settles(server, "queue_jobs")
        wait_for(lambda: server.metric("unsent_bytes") > 2 * MB)
        time.sleep(1.2)  # until the server has checked on its readers
        assert len(reply.read()) == pytest.approx(500 * 0.4 * 24000 * 2, abs=200)

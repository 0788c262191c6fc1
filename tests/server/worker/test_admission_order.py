"""The order in which a worker decodes its jobs' files, and what it holds meanwhile."""

import queue
import threading
from types import SimpleNamespace

import pytest
from PIL import Image

from impasto.errors import RequestError
from impasto.media.image import read_image
from impasto.server.protocol import (
    AdmitMsg,
    CancelMsg,
    Completed,
    EventMsg,
    Failed,
    JobSpec,
    JsonChunk,
    Outcome,
    PrecheckMsg,
    ReplyMsg,
    StartMsg,
    SubmitMsg,
)
from impasto.server.worker.main import Worker
from impasto.server.worker.outbox import Outbox

from serving import png, wait_for

MB = 2**20


def worker_of(max_decoded_mb=2048, **service):
    """Return a worker that runs in this process, and the queue of the messages that it sends."""
    sent = queue.SimpleQueue()
    start = StartMsg("", {"limits": {"max_decoded_mb": max_decoded_mb}}, "info", False)
    worker = Worker(SimpleNamespace(send=sent.put), start)
    worker._service = SimpleNamespace(cancel=lambda id: None, stats=dict, **service)
    threading.Thread(target=worker._outbox.run, daemon=True).start()
    return worker, sent


def test_only_videos_wait_for_a_video():
    done, decoded = queue.SimpleQueue(), threading.Event()

    def submit(id, spec, emit):
        if id == "first video":
            decoded.wait(60)
        done.put(id)

    worker, _ = worker_of(submit=submit, admit=lambda spec: done.put("validation"))
    video, text = JobSpec("video", {}, has_clips=True), JobSpec("video", {})
    for message in (SubmitMsg("first video", video), SubmitMsg("second video", video), SubmitMsg("text", text)):
        worker._on_message(message)
    worker._on_message(AdmitMsg("query", video))
    assert {done.get(timeout=60), done.get(timeout=60)} == {"text", "validation"}
    decoded.set()
    assert [done.get(timeout=60), done.get(timeout=60)] == ["first video", "second video"]


@pytest.mark.parametrize(("has_clips", "check"), [(False, "admit"), (True, "precheck")])
def test_a_precheck_is_a_whole_admission_unless_that_would_decode_a_file(has_clips, check):
    def refuse(spec):
        raise RequestError("is wrong", "lora")

    worker, sent = worker_of(**{"admit": lambda spec: {}, "precheck": lambda spec: None} | {check: refuse})
    worker._on_message(PrecheckMsg("query", JobSpec("video", {}, has_clips=has_clips)))
    while not isinstance(reply := sent.get(timeout=60), ReplyMsg):
        pass
    assert (reply.error.status, reply.error.param) == (400, "lora")


def test_images_wait_for_room_in_order_of_priority():
    started, emits = queue.SimpleQueue(), {}
    large, small = png(Image.new("1", (2560, 2048))), png(Image.new("1", (512, 512)))  # 20 MB and 1 MB

    def submit(id, spec, emit):
        read_image(spec.values["messages"][0]["data"])
        emits[id] = emit
        started.put(id)

    def precheck(spec):
        if spec.priority < 0:
            raise RequestError("is wrong")

    def send(id, image=large, priority=0):
        worker._on_message(SubmitMsg(id, JobSpec("chat", {"messages": [{"data": image}]}, priority=priority)))

    def holds(megabytes, waiting):
        wait_for(lambda: worker._stats()["decoded_inputs"] == {"bytes": megabytes * MB, "waiting": waiting})

    worker, sent = worker_of(50, submit=submit, precheck=precheck)
    for id in "abcd":
        send(id)
    holds(40, 2)
    send("urgent", priority=1)  # which jobs of a lower priority do not hold up, until all of the room is taken
    holds(60, 2)
    send("next", priority=1)
    send("most urgent", priority=2)
    send("small", small)
    holds(61, 4)
    assert [started.get() for _ in range(4)] == ["a", "b", "urgent", "small"]
    send("bad", priority=-1)
    refused = next(message for message in iter(lambda: sent.get(timeout=60), None) if isinstance(message, EventMsg))
    assert refused == EventMsg("bad", Failed(400, "invalid_value", "is wrong"))
    worker._on_message(CancelMsg("c"))
    holds(61, 3)
    worker._on_message(CancelMsg("a"))
    assert started.get(timeout=60) == "most urgent"
    for id in ("b", "urgent", "small", "most urgent"):
        emits[id](Completed(Outcome([], {})))
    assert [started.get(timeout=60), started.get(timeout=60)] == ["next", "d"]
    holds(40, 0)


@pytest.mark.parametrize("size", [MB, 20 * MB])
def test_chunks_wait_while_the_outbox_is_full(size):
    sent, accepted = [], []
    outbox = Outbox(SimpleNamespace(send=sent.append))

    def stream():
        for _ in range(20):
            outbox.put(EventMsg("a", JsonChunk("stage", chunk)))
            accepted.append(size)

    chunk = bytes(size)
    (stage := threading.Thread(target=stream, daemon=True)).start()
    stage.join(0.2)
    assert sum(accepted) <= 8 * MB + size
    threading.Thread(target=outbox.run, daemon=True).start()
    wait_for(lambda: len(sent) == 20)

"""A job whose video is being decoded holds up no job of another kind, and no validation."""

import queue
import threading
from types import SimpleNamespace

from impasto.server.protocol import AdmitMsg, JobSpec, StartMsg, SubmitMsg
from impasto.server.worker.main import Worker


def test_only_videos_wait_for_a_video():
    done, decoded = queue.SimpleQueue(), threading.Event()

    def submit(id, spec, emit):
        if id == "first video":
            decoded.wait(60)
        done.put(id)

    worker = Worker(None, StartMsg("", {}, "info", False))
    worker._service = SimpleNamespace(submit=submit, admit=lambda spec: done.put("validation"))
    video, text = JobSpec("video", {}, has_clips=True), JobSpec("video", {})
    for message in (SubmitMsg("first video", video), SubmitMsg("second video", video), SubmitMsg("text", text)):
        worker._on_message(message)
    worker._on_message(AdmitMsg("query", video))
    assert {done.get(timeout=60), done.get(timeout=60)} == {"text", "validation"}
    decoded.set()
    assert [done.get(timeout=60), done.get(timeout=60)] == ["first video", "second video"]

"""Runs `impasto serve` with workers that answer at once, for http_throughput.py.

SIGUSR1 starts a sampling profile of the HTTP process, and SIGUSR2 writes it to the file that $PROFILE names.
"""

import json
import os
import signal
import sys
import threading
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path

from impasto.server.protocol import Completed, Outcome, Output, ProgressEvent

PERIOD = 0.002  # seconds
STEP = 0.01  # seconds, which is long enough for each progress event to be sent alone
WAITS = {"selectors.select", "thread._worker"}  # where the two threads are when they have nothing to do


class StubService:
    """A service with no model. The prompt is the output's size in bytes, and only steps take time."""

    def __init__(self, settings):
        self.noise = os.urandom(16 << 20)

    def describe(self):
        return {}

    def admit(self, spec):
        return {"pinned": {"seed": 0}, "facts": {"seed": 0, "quality": "auto", "prompt": spec.values["prompt"]}}

    def submit(self, id, spec, emit):
        last_step = ProgressEvent(1, 1, 1.0)  # the one progress event that is never throttled
        for _ in range(spec.values.get("num_inference_steps", 1) - 1):
            emit(last_step)
            time.sleep(STEP)
        emit(last_step)
        output = Output(spec.format, self.noise[: int(spec.values["prompt"])], {"seed": 0})
        emit(Completed(Outcome([output], {})))

    def cancel(self, id):
        pass

    def stats(self):
        return {}

    def sleep(self):
        pass

    def wake(self):
        pass


def location_of(frame):
    """Return a stack's innermost Impasto function, or else the library that is running."""
    innermost = f"{Path(frame.f_code.co_filename).stem}.{frame.f_code.co_name}"
    if innermost in WAITS:
        return "idle"
    while frame:
        module = frame.f_globals.get("__name__", "")
        if module.startswith("impasto."):
            return f"{module.rpartition('.')[2]}.{frame.f_code.co_name}"
        if (package := module.partition(".")[0]) in ("fastapi", "starlette", "uvicorn", "asyncio"):
            return "sockets" if module == "asyncio.selector_events" else package
        frame = frame.f_back
    return innermost


def profile_at_signals():
    samples = {"loop": Counter(), "store": Counter()}

    def sample(_, frame):
        samples["loop"][location_of(frame)] += 1
        frames = sys._current_frames()
        for thread in threading.enumerate():
            if thread.name.startswith("impasto-store") and thread.ident in frames:
                samples["store"][location_of(frames[thread.ident])] += 1

    def write(*_):
        signal.setitimer(signal.ITIMER_REAL, 0)
        (partial := Path(os.environ["PROFILE"] + ".partial")).write_text(json.dumps(samples))
        partial.rename(os.environ["PROFILE"])
        for counter in samples.values():
            counter.clear()

    signal.signal(signal.SIGALRM, sample)
    signal.signal(signal.SIGUSR1, lambda *_: signal.setitimer(signal.ITIMER_REAL, PERIOD, PERIOD))
    signal.signal(signal.SIGUSR2, write)


if __name__ == "__main__":
    import impasto.server.main as module
    from impasto.cli.main import main

    profile_at_signals()
    serve = module.serve
    module.serve = lambda options, specs: serve(
        options, [replace(spec, service="stub_service:StubService") for spec in specs]
    )
    sys.exit(main())

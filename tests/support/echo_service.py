"""A service with no model, so that the tests of supervision can afford many workers. Run it in place of `impasto`."""

import errno
import os
import secrets
import subprocess
import sys
import threading
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

from impasto.errors import RequestError
from impasto.server.protocol import Completed, MemoryUse, Outcome, Output, ProgressEvent, Returned, Survey

GB = 2**30


def memory_of(settings):
    """A model whose path is like "6gb" has such weights, and needs 1 GB to work in. Any other needs next to nothing."""
    path = settings["options"]["model_path"]
    weights, working = (int(path[:-2]) * GB, GB) if path.endswith("gb") else (1, 1)
    return MemoryUse([weights], working, working, asleep=0, host_asleep=weights)


def survey(replicas):
    """Put each replica on one of four imaginary GPUs of 24 GB."""
    devices = [
        [device if ":" in (device := each["options"].get("device", "")) else f"cuda:{number}"]
        for number, each in enumerate(replicas)
    ]
    return Survey(devices, memory_of(replicas[0]), {device: 24 * GB for (device,) in devices}, gpus=4)


class Echo:
    """Outputs a job's prompt and seed, num_frames times. A prompt that starts with "hold" waits for a file."""

    def __init__(self, settings):
        self.marks, self.stops = Path(os.environ["MARKS"]), {}
        self.device = threading.Lock()
        self.path = settings["options"]["model_path"]
        self.name, self.memory = settings["name"], memory_of(settings)
        if self.path == "refused":
            raise RequestError("cannot be loaded", "vae_path")
        if (self.marks / "slow").exists():
            threading.Event().wait()
        if (self.marks / "unloadable").exists() or (self.marks / f"unloadable {self.name}").exists():
            raise OSError("the weights have gone")
        if (mark := self.marks / f"ranks of {self.name}").exists():  # each lives on for as long as the file does
            with mark.open("a") as file:
                print(subprocess.Popen(["sh", "-c", 'while [ -e "$0" ]; do sleep 0.2; done', mark]).pid, file=file)

    def describe(self):
        if self.path == "experts":
            return {"lora_targets": ["all", "transformer", "transformer_2"]}
        return {"output": self.path} if self.path in ("picture", "video") else {}

    def memory_use(self):
        return self.memory

    def set_share(self, working, device_bytes):
        pass

    def release_memory(self):
        with self.device:
            pass

    def track(self, activity):
        self.activity = activity

    def admit(self, spec):
        if spec.values["prompt"] == "poison":
            os._exit(7)
        if not all((self.marks / f"added {id} {os.getpid()}").exists() for id in spec.additions):
            raise RequestError("this worker lacks it", "lora")
        seed = spec.values.get("seed", secrets.randbelow(2**32))
        facts = {name: spec.values.get(name) for name in ("prompt", "width", "height")}
        return {"pinned": {"seed": seed}, "facts": facts | {"seed": seed, "quality": "auto"}}

    def precheck(self, spec):
        if spec.values["prompt"] == "wrong":
            raise RequestError("is wrong", "prompt")

    def submit(self, id, spec, emit):
        self.admit(spec)
        if "needs 10gb" in spec.values["prompt"] and spec.working < 10 * GB:
            return emit(Returned(10 * GB))
        if "decoded" in spec.values["prompt"]:
            from impasto.media.image import read_image

            read_image(spec.values["image_path"][0])
        self.stops[id] = threading.Event()
        threading.Thread(target=self.work, args=(id, spec.values, emit, self.stops[id]), daemon=True).start()

    def work(self, id, values, emit, stop):
        if values["prompt"].startswith("hold the device"):  # one call that should be short, and that hears no cancel
            self.activity.expect(id, 0.01)
            self.activity.on_device({id})
            with self.device:
                self.run(values, emit, threading.Event())
            self.activity.on_device(())
            return
        with nullcontext() if "queued" in values["prompt"] else self.activity.working(id):
            self.run(values, emit, stop)

    def run(self, values, emit, stop):
        prompt, seed = values["prompt"], values.get("seed", 0)
        if "queued" not in prompt:  # as if it waited in an engine's queue
            began = self.marks / "began hold further"  # this one gets a tenth further at each attempt
            tenths = len(began.read_text().split()) if prompt == "hold further" and began.exists() else 0
            emit(ProgressEvent(step=0, steps=1, fraction=tenths / 10))
        if prompt.startswith(("hold", "crash")):
            with (self.marks / f"began {prompt}").open("a") as file:
                print(os.getpid(), file=file)
        if prompt == "crash":
            os._exit(7)
        while prompt.startswith("hold") and not (self.marks / f"free {prompt}").exists():
            if stop.wait(0.01):
                return
        data = f"{prompt} {seed};".encode() * values.get("num_frames", 1)
        emit(Completed(Outcome([Output("mp4", data, {"seed": seed})], {})))

    def cancel(self, id):
        self.stops.pop(id, threading.Event()).set()

    def add(self, addition, is_checked):
        """Refuse a file that holds "bad" or this process's id, and die of one that holds "crash"."""
        if (mark := self.marks / "no descriptors at add").exists():
            mark.unlink()
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        text = Path(addition.source).read_text() if Path(addition.source).exists() else "bad"
        if text == "crash":
            os._exit(7)
        if text in ("bad", str(os.getpid())):
            raise RequestError("does not fit this model", "path")
        (self.marks / f"added {addition.id} {os.getpid()}").write_text(f"{addition.name} {addition.source}")
        return {"name": addition.name, "scale": addition.scale}

    def remove(self, id):
        (self.marks / f"added {id} {os.getpid()}").unlink(missing_ok=True)

    def stats(self):
        return {}

    def sleep(self):
        if (mark := self.marks / "crash at sleep").exists():
            mark.unlink()
            os._exit(7)
        (self.marks / f"asleep {os.getpid()}").touch()

    def wake(self):
        if (mark := self.marks / "crash at wake").exists():
            mark.unlink()
            os._exit(7)
        (self.marks / f"asleep {os.getpid()}").unlink(missing_ok=True)


if __name__ == "__main__":
    import impasto.server.main as module
    from impasto.cli.main import main

    serve = module.serve
    module.serve = lambda options, specs: serve(
        options, [spec if "graph" in spec.settings else replace(spec, service="echo_service:Echo") for spec in specs]
    )
    sys.exit(main())

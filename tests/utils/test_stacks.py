"""A thread may end at any point of a read of its stack. Each case runs in a process of its own, as a fault crashes."""

import gc
import itertools
import subprocess
import sys
import threading
import weakref

import pytest

from impasto.utils.stacks import locals_of, other_stacks

DEPTH = 40


class Stepped(threading.Thread):
    """Runs a function that stops at each call of the `pause` that it is given."""

    def __init__(self, function):
        super().__init__(target=function, args=[self._pause], daemon=True)
        self._paused, self._resumed = threading.Semaphore(0), threading.Semaphore(0)
        self.start()
        self._paused.acquire()

    def _pause(self):
        self._paused.release()
        self._resumed.acquire()

    def step(self):
        self._resumed.release()
        self._paused.acquire()

    def finish(self):
        self._resumed.release()
        self.join()


def nested(pause, depth=DEPTH):
    return nested(pause, depth - 1) if depth > 1 else pause()


def read_with_an_end_in_collection(number):
    thread, collections = Stepped(nested), itertools.count()

    def on_collection(phase, _):
        if phase == "start" and threading.get_ident() != thread.ident and next(collections) == number:
            thread.finish()

    gc.callbacks.append(on_collection)
    stack = other_stacks().get(thread.ident, [])
    gc.callbacks.clear()
    thread.finish()
    return sum(frame.f_code is nested.__code__ for frame in stack)


def thread_ends_during_a_garbage_collection():
    gc.set_threshold(1, 1000, 1000)
    depths = {read_with_an_end_in_collection(number) for number in reversed(range(DEPTH))}
    assert depths - {0} == {DEPTH}  # 0 if the thread ended before the read
    assert gc.get_threshold()[:2] == (1, 1000)


def thread_ends_while_its_old_variable_is_freed():
    def encode(pause):
        embedding, scale = {"stands for a tensor"}, 0.5
        pause()
        embedding = None
        pause()
        return embedding, scale

    thread = Stepped(encode)
    (frame,) = [frame for frame in other_stacks()[thread.ident] if frame.f_code is encode.__code__]
    weakref.finalize(locals_of(frame)["embedding"], thread.finish).atexit = False
    thread.step()
    variables = locals_of(frame)
    assert not thread.is_alive()  # so the old value was not kept any longer
    assert variables == {"pause": thread._pause, "embedding": None, "scale": 0.5}


@pytest.mark.parametrize("case", [thread_ends_during_a_garbage_collection, thread_ends_while_its_old_variable_is_freed])
def test_reading_the_stack_of_a_thread_that_ends_does_not_crash(case):
    done = subprocess.run([sys.executable, "-X", "dev", __file__, case.__name__], capture_output=True, timeout=120)
    assert done.returncode == 0, done.stderr.decode()


if __name__ == "__main__":
    globals()[sys.argv[1]]()

"""Jobs that keep checkpoints in memory, and resume from a part of them as if their process had died."""

from dataclasses import dataclass, field

from impasto.engine.resume.job_log import JobLog, identity_of


@dataclass
class Attempt:
    """One try at a request. `entries` has each output's checkpoints, as a store would hold them afterwards."""

    entries: dict = field(default_factory=dict)
    events: list = field(default_factory=list)
    result: object = None

    def write(self, output, index, data):
        entries = self.entries.setdefault(output, [])
        assert index <= len(entries)
        entries[index:] = [data]

    def first(self, count):
        """Return the checkpoints that there were after this many calls of each output."""
        return {output: entries[:count] for output, entries in self.entries.items()}

    def metric(self, name):
        return self.result.metrics[name]


def attempt(engine, request, saved=None, max_bytes=2**30, previews=0, group_seconds=0):
    made = Attempt({output: list(entries) for output, entries in (saved or {}).items()})
    call = engine.processor.admit(request)
    identity = identity_of(engine.processor.checkpoint, call.request)
    log = JobLog(identity, made.write, max_bytes, saved, group_seconds=group_seconds)
    made.result = engine.submit_call(call, previews=previews, listener=made.events.append, log=log).result()
    return made

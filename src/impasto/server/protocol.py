"""The messages between the HTTP process and its worker, and the interface of what a worker serves.

Each message is a tagged struct in a frame of `runtime/ipc.py`. The HTTP process sends any files that the worker lacks,
then `StartMsg`. The worker answers with `ReadyMsg` or `LoadFailedMsg`, and after that takes jobs and queries. Its first
queries are an `AddMsg` for each LoRA and plan that an admin has added.
"""

from collections.abc import Callable
from typing import Any, Literal, Protocol, runtime_checkable

import msgspec

Data = dict[str, Any]  # a JSON-like object whose keys depend on the model or the client
RAY_CPUS, RAY_GPUS = "CPUs", "GPUs"


class JobSpec(msgspec.Struct, frozen=True, omit_defaults=True):
    """A job as a route hands it to a worker. Unfinished jobs store theirs, so a change here changes the schema."""

    task: str  # image, video or audio; for a graph chat, speech, transcribe, voice or graph
    values: Data
    names: dict[str, str] = {}  # the client's name for each value that it calls differently, for error messages
    format: str = ""
    compression: int | None = None
    priority: int = 0
    batch_group: int = 0  # an engine batches only jobs of one group; the load balancer sets it, so it is never stored
    stream: bool = False  # whether the client reads a stream, which needs `Accepted` and a graph's chunks
    progress: bool = False
    previews: int = 0
    has_clips: bool = False  # whether `values` holds a video or audio, which can take long to decode
    checkpoint_bytes: int = 0  # how much of each output's checkpoints the server may keep; 0 for none
    resumes: bool = False  # an earlier attempt had begun, and its checkpoints have been sent ahead
    is_admitted: bool = False  # a worker validated it before it was stored, or for an earlier attempt
    owner: str = ""  # the name of the API key that sent it, for fair scheduling; it never reaches an output
    additions: list[str] = []  # the ids of the added LoRAs and plan that `values` names
    working: int = 0  # the working memory that is reserved for it on a shared device; it is never stored


class Addition(msgspec.Struct, frozen=True, omit_defaults=True):
    """A LoRA or a plan that an admin has added to a running server. It is stored, so fields may only be added."""

    id: str
    kind: Literal["lora", "plan"]
    name: str
    source: str  # a file, or for a LoRA also a folder or a hub id
    weight_name: str = ""
    target: str = ""
    scale: float = 0.0  # in a request that chooses no LoRA


class Output(msgspec.Struct, frozen=True):
    """One encoded image, video or audio clip, or a graph's encoded `GraphResult`."""

    format: str
    data: bytes
    facts: Data  # seed, size and length
    thumbnail: bytes = b""


class Outcome(msgspec.Struct, frozen=True):
    """The result of a completed job."""

    outputs: list[Output]
    report: Data  # timings, counts and warnings
    default_values: Data = {}  # of the body's fields that the client left out, so that a repeat can give them


class Usage(msgspec.Struct):
    """The token counts of one reply."""

    prompt_tokens: int
    completion_tokens: int


class Segment(msgspec.Struct):
    """A stretch of a transcript, with its times in seconds. The figures are Whisper's, which a graph may leave out."""

    start: float
    end: float
    text: str
    seek: int = 0
    tokens: list[int] = []
    avg_logprob: float = 0.0
    no_speech_prob: float = 0.0


class GraphResult(msgspec.Struct, omit_defaults=True):
    """The result of a graph's job. It is stored if the request has an Idempotency-Key, so fields may only be added."""

    text: str = ""
    audio: bytes = b""  # encoded; empty if it was streamed
    finish_reason: Literal["stop", "length"] = "stop"
    usage: Usage | None = None
    transcript: str | None = None
    language: str | None = None
    duration: float | None = None
    segments: list[Segment] = []
    json: bytes = b""  # the whole result of a graph that declares no tasks


class DeviceStatus(msgspec.Struct):
    """The call that a worker's device is in, if any. All figures are in seconds."""

    seconds: float = 0  # since it began
    expected: float | None = None  # how long it may take
    abandoned: float = 0  # since the last of its jobs was cancelled
    invested: float = 0  # the device's time that the unfinished jobs have had, and would lose with the worker


class MemoryUse(msgspec.Struct):
    """What one replica needs, in bytes. On Ray, its devices are the cluster's CPUs and GPUs, and `weights` counts."""

    weights: list[int | None]  # on each of its devices, with the process's own overhead; None if that is not known yet
    working: int = 0  # on each device, for one request of the default size
    batch: int = 0  # likewise, for a full batch of them
    host: int = 0  # beside devices that have memory of their own
    asleep: int | None = None  # what stays on each device while it sleeps; None if sleep would free nothing
    host_asleep: int = 0


class Survey(msgspec.Struct):
    """What is known of a model's needs before it loads."""

    devices: list[list[str]]  # of each replica
    use: MemoryUse
    capacity: dict[str, int] = {}  # of those devices that have memory of their own
    gpus: int = 0  # that the machine has


class _Tagged(msgspec.Struct, frozen=True, tag=True, array_like=True):
    """The base of events and messages. On the wire, each is an array that starts with its class's name."""


class Accepted(_Tagged, frozen=True):
    """The job passed validation, so its stream can open with status 200."""


class ProgressEvent(_Tagged, frozen=True):
    """A denoising step has finished. `fraction` is of the whole job, over all its outputs."""

    step: int
    steps: int | None  # known after the first step
    fraction: float
    output: int = 0
    outputs: int = 1


class PreviewEvent(_Tagged, frozen=True):
    """An encoded image of an unfinished output. `index` counts the previews of that output."""

    output: int
    index: int
    format: str
    data: bytes
    width: int
    height: int


class CheckpointEvent(_Tagged, frozen=True):
    """The entry at `index` in an output's checkpoints. It voids any that were stored from there on."""

    output: int
    index: int
    data: bytes


class ResumedEvent(_Tagged, frozen=True):
    """An output has come to the end of its earlier checkpoints, at this step."""

    step: int


class TextChunk(_Tagged, frozen=True):
    """The next piece of a graph's written reply."""

    text: str


class AudioChunk(_Tagged, frozen=True):
    """The next bytes of a graph's encoded audio."""

    audio: bytes


class JsonChunk(_Tagged, frozen=True):
    """A value that a stage yielded, in a graph that declares no tasks."""

    stage: str
    json: bytes


class Completed(_Tagged, frozen=True):
    """The last event of a job that succeeded."""

    outcome: Outcome


class Failed(_Tagged, frozen=True):
    """The last event of a job that failed, with the fields of an `ApiError`."""

    status: int
    code: str
    message: str
    param: str | None = None
    retry_after: int | None = None


class Returned(_Tagged, frozen=True):
    """The last event of a job that has not begun, as it needs this much working memory and the model has less."""

    working: int


ChunkEvent = TextChunk | AudioChunk | JsonChunk
LastEvent = Completed | Failed | Returned
JobEvent = Accepted | ProgressEvent | PreviewEvent | CheckpointEvent | ResumedEvent | ChunkEvent | LastEvent
Emit = Callable[[JobEvent], None]


def payload_size(event: JobEvent) -> int:
    """Return roughly the bytes that a chunk, a preview or a progress event holds in memory."""
    return 128 + sum(len(value) for value in msgspec.structs.astuple(event) if isinstance(value, bytes | str))


class FileChunkMsg(_Tagged, frozen=True):
    """The next bytes of a file that the worker's machine lacks; see `file_sync.py`."""

    name: str
    data: bytes


class FileEndMsg(_Tagged, frozen=True):
    """The end of a group of files. The stored path of `name` replaces the setting that `keys` lead to."""

    name: str
    keys: list[str | int]
    addition_id: str = ""  # of the addition that the files are for, and are deleted with


class StartMsg(_Tagged, frozen=True):
    """The instruction to load: call `service`, a "module:name", with `settings`."""

    service: str
    settings: Data
    log_level: str
    metered: bool  # the load balancer needs every job's progress, whether or not the client asked for it


class CheckpointMsg(_Tagged, frozen=True):
    """The next entry in the checkpoints of a job that is about to be submitted."""

    id: str
    output: int
    data: bytes


class SubmitMsg(_Tagged, frozen=True):
    """A job to validate and run. The worker reports on it with `EventMsg`."""

    id: str
    spec: JobSpec
    suspect: bool = False  # it may have killed a worker, so it joins no batch, and its calls are reported exactly


class CancelMsg(_Tagged, frozen=True):
    """The instruction to stop a job. There is no reply."""

    id: str


class ClearMsg(_Tagged, frozen=True):
    """The news that a job is no longer a suspect. There is no reply."""

    id: str


class ShareMsg(_Tagged, frozen=True):
    """The working memory that the model may use now, and the most that it can have of a device. There is no reply."""

    working: int
    device_bytes: int


class ReleaseMsg(_Tagged, frozen=True):
    """A query that is answered once the worker has given back the memory of its ended jobs, cancelled ones included."""

    id: str


class AdmitMsg(_Tagged, frozen=True):
    """A query that validates a job without running it."""

    id: str
    spec: JobSpec


class PrecheckMsg(_Tagged, frozen=True):
    """A query that validates a waiting job, as far as that is possible without decoding its files."""

    id: str
    spec: JobSpec


class StatsMsg(_Tagged, frozen=True):
    """A query for the service's counters."""

    id: str


class ProbeMsg(_Tagged, frozen=True):
    """A query for the `DeviceStatus`, which is answered whatever the service is doing."""

    id: str


class SleepMsg(_Tagged, frozen=True):
    """A query that moves the weights off the device."""

    id: str


class WakeMsg(_Tagged, frozen=True):
    """A query that moves the weights back to the device."""

    id: str


class AddMsg(_Tagged, frozen=True):
    """A query that validates an addition and keeps it for the jobs that name it. Its files may precede it."""

    id: str
    addition: Addition
    is_checked: bool  # another worker has read its weights already


class RemoveMsg(_Tagged, frozen=True):
    """The instruction to forget the addition with this id. There is no reply."""

    id: str


class ReadyMsg(_Tagged, frozen=True):
    """The worker's first message, once its model is warm."""

    description: Data
    memory: MemoryUse | None = None  # if its settings have `device_bytes`


class LoadFailedMsg(_Tagged, frozen=True):
    """The worker's only message if it cannot load. `field` names the option at fault, if one is."""

    message: str
    field: str | None


class EventMsg(_Tagged, frozen=True):
    """An event of the job with this id."""

    id: str
    event: JobEvent


class ReplyMsg(_Tagged, frozen=True):
    """The answer to the query with this id."""

    id: str
    result: Data = {}
    error: Failed | None = None


class RunningMsg(_Tagged, frozen=True):
    """The jobs and queries that the worker is working on. It is sent before the work on a new one begins."""

    ids: list[str]


class StagesMsg(_Tagged, frozen=True):
    """The stages of a graph that are down. `stranded` says that the cluster has no resources for one of them."""

    down: list[str]
    stranded: bool = False


class StageDiedMsg(_Tagged, frozen=True):
    """The process that ran the `died` stages has ended with this exit status."""

    down: list[str]
    died: list[str]
    status: int


Query = AdmitMsg | PrecheckMsg | StatsMsg | ProbeMsg | SleepMsg | WakeMsg | ReleaseMsg | AddMsg
Instruction = CheckpointMsg | SubmitMsg | CancelMsg | ClearMsg | RemoveMsg | ShareMsg
ToWorker = FileChunkMsg | FileEndMsg | StartMsg | Instruction | Query
FromWorker = ReadyMsg | LoadFailedMsg | EventMsg | ReplyMsg | RunningMsg | StagesMsg | StageDiedMsg


class Service(Protocol):
    """What a worker serves: an engine or a graph. It is built from plain settings, and is warm once built."""

    def describe(self) -> Data:
        """Return the model's entry for /v1/models."""

    def admit(self, spec: JobSpec, /) -> Data:
        """Validate a job. Return `pinned`, the values that make a rerun identical, and `facts` about its outputs."""

    def submit(self, id: str, spec: JobSpec, emit: Emit, /) -> None:
        """Validate a job and start it. `emit` never blocks, and any thread may call it."""

    def cancel(self, id: str) -> None:
        """Stop a job, if it exists. This must not block."""

    def stats(self) -> Data: ...

    def sleep(self) -> None: ...

    def wake(self) -> None: ...


@runtime_checkable
class Resumable(Protocol):
    """A service whose jobs can resume from checkpoints. Neither method may block."""

    def add_checkpoint(self, id: str, output: int, data: bytes) -> None: ...

    def drop_checkpoints(self, id: str) -> None: ...


@runtime_checkable
class Extensible(Protocol):
    """A service that takes LoRAs and plans while it runs. One thread calls these methods, and they may block."""

    def add(self, addition: Addition, is_checked: bool) -> Data:
        """Validate an addition, and return its entry for the model card."""

    def remove(self, id: str) -> None:
        """Forget an addition, if it exists."""


@runtime_checkable
class Sharing(Protocol):
    """A service that says how much memory it needs, and keeps to its share of a device that other models use too."""

    def memory_use(self) -> MemoryUse: ...

    def set_share(self, working: int, device_bytes: int) -> None: ...

    def release_memory(self) -> None:
        """Return what ended jobs have left on the device. It waits for a cancelled job that is still computing."""


@runtime_checkable
class Staged(Protocol):
    """A service with stage processes of its own, which may die while the worker lives."""

    def watch(self, send: Callable[[StagesMsg | StageDiedMsg], None]) -> None:
        """Send the state of the stages now, and at each change."""

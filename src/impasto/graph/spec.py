"""What passes between a graph's coordinator and a stage process: resolved settings, and control messages."""

from msgspec import UNSET, Struct

from impasto.runtime.child import Failure, Fatal
from impasto.runtime.ipc import Message

CLIENT = ""  # stands for the client wherever a stage's name is expected
COUNTERS = ("count", "errors", "seconds", "queue_seconds")  # these are summed over restarts
GAUGES = ("queue", "running", "held")
VRAM = "vram_bytes"  # the most that the process of a stage on a GPU has reserved


class RelaySpec(Struct, frozen=True):
    """How a stage sends tensors to other processes, and where it puts those that it receives."""

    backend: str = "shm"
    slot_bytes: int = 512 * 2**20
    credits: int = 2
    rank: int = 0
    world_size: int = 1
    device: str = "cpu"  # receives the tensors that were on a GPU at the sender
    move_all: bool = False  # the device was set explicitly, so CPU tensors are moved there too
    host: str = "127.0.0.1"  # this process's address, for whatever listens on a port


class StageSpec(Struct, frozen=True):
    """One stage's settings and edges, with every default resolved."""

    name: str
    factory: str
    arguments: dict[str, object]
    model_path: str | None
    gpu: int | None
    memory_fraction: float | None
    static_fraction: float | None
    relay: RelaySpec
    senders: list[str]  # the stages that send it a payload
    streamers: list[str]  # the stages that send it chunks
    starts_on_chunk: bool
    joins: bool  # it waits for several payloads, and merges them
    targets: list[str]  # CLIENT, for a terminal stage
    fused_to: str | None
    stream_to: list[str]
    hooks: dict[str, str]
    projections: dict[str, str]
    tp_rank: int = 0
    tp_size: int = 1


class Follower(Struct, frozen=True):
    """The settings of a tensor-parallel rank above 0, which rank 0 starts."""

    gpu: int | None
    memory_fractions: dict[int, float]
    env: dict[str, str]  # laid over its machine's environment
    python: str | None


class ProcessSpec(Struct, frozen=True):
    """The stages that one process runs, and how it reaches the others."""

    stages: list[StageSpec]
    memory_fractions: dict[int, float]  # by GPU
    addresses: dict[str, str]  # by stage
    folder: str  # of the graph's sockets; empty on a cluster
    import_path: list[str]
    followers: list[Follower] = []
    workdir: str | None = None  # on a cluster, the client's working directory


class StageInit(Struct, array_like=True):
    """The coordinator's first message to a stage process."""

    spec: ProcessSpec
    floor: int  # requests with lower numbers were sent before this process started, and it ignores them


class DropMsg(Message):
    """A request has ended, as has every request below `floor`. The process answers with `StatsMsg`."""

    number: int
    floor: int


class GetStatsMsg(Message):
    """A query, which the process answers with `StatsMsg`."""

    query: int


class StageStats(Struct):
    """A stage's COUNTERS and GAUGES, and whatever its own `stats` method returned."""

    numbers: dict[str, float] = {}
    own: object = UNSET


class StatsMsg(Message):
    """The statistics of each stage in a process. `query` is 0 unless this answers a `GetStatsMsg`."""

    stages: dict[str, StageStats]
    query: int


class ReadyMsg(Message):
    """Every stage of the process is built. Those in `wants_request` need the client's payload, for their `context`."""

    wants_request: list[str]
    concurrency: int  # the most requests that one of the stages takes at once, apart from those that follow a stream


class PassedMsg(Message):
    """A stage has sent everything that it will send for a request."""

    number: int
    stage: str


class FailedMsg(Message):
    """A request has failed in one of the process's stages."""

    number: int
    failure: Failure


ToStage = DropMsg | GetStatsMsg
FromStage = ReadyMsg | StatsMsg | PassedMsg | FailedMsg | Fatal

"""What a stage's process is told: plain data, with every default resolved."""

from typing import Any

from msgspec import Struct

CLIENT = ""  # the client's place among the names of stages
COUNTERS = ("count", "errors", "seconds", "queue_seconds")  # these outlive a restart
GAUGES = ("queue", "running", "held")


class RelaySpec(Struct, frozen=True):
    backend: str = "shm"
    slot_bytes: int = 512 * 2**20
    credits: int = 2
    rank: int = 0
    world_size: int = 1
    device: str = "cpu"  # where tensors that left an accelerator arrive
    move_all: bool = False  # the device was named, so those from a CPU go there too
    host: str = "127.0.0.1"  # this process's address, for whatever listens on a port


class StageSpec(Struct, frozen=True):
    name: str
    factory: str
    arguments: dict[str, Any]
    model_path: str | None
    gpu: int | None
    memory_fraction: float | None
    static_fraction: float | None
    relay: RelaySpec
    senders: list[str]
    streamers: list[str]
    starts_on_chunk: bool
    joins: bool
    targets: list[str]  # the client, for a terminal
    fused_to: str | None
    stream_to: list[str]
    hooks: dict[str, str]
    projections: dict[str, str]
    tp_rank: int = 0
    tp_size: int = 1


class Follower(Struct, frozen=True):
    """A tensor-parallel rank above 0, which rank 0 starts."""

    gpu: int | None
    memory_fractions: dict[int, float]
    env: dict[str, str]  # laid over that of its place
    python: str | None


class ProcessSpec(Struct, frozen=True):
    stages: list[StageSpec]
    memory_fractions: dict[int, float]  # by GPU
    addresses: dict[str, str]  # by stage
    folder: str  # empty on a cluster
    import_path: list[str]
    followers: list[Follower] = []
    workdir: str | None = None  # on a cluster, the client's


class Failure(Struct, frozen=True):
    """An error on its way to the client."""

    message: str
    is_request_error: bool = False
    field: str | None = None
    trace: str = ""

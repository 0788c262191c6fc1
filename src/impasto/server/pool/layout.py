"""How many replicas there are, and what each is started with."""

import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from impasto.server.file_sync import FileGroup
from impasto.server.options import ServeOptions
from impasto.server.pool.rooms import Room, here
from impasto.server.pool.supervisor import Launch
from impasto.server.protocol import Data, StartMsg


@dataclass(frozen=True)
class Share:
    """What one replica has of the hardware."""

    settings: Data = field(default_factory=dict)  # laid over the service's
    env: Mapping[str, str] = field(default_factory=dict)
    room: Room = here
    files: Sequence[FileGroup] = ()


Shares = Callable[[int], Share]  # by the replica's number


class Layout:
    def __init__(self, options: ServeOptions, service: str, settings: Data, shares: Shares, scratch: Path) -> None:
        self.fewest, self.most = options.replicas
        self.single = self.most == 1
        self.pooled = not self.single or options.ray_address is not None  # a death is then no news to a client
        # Jobs wait at the front only for an engine. A graph does not tell how many it could work on at once.
        self.metered = not self.single and "graph" not in settings
        self._options, self._service, self._settings, self._shares = options, service, settings, shares
        self._scratch = scratch

    def launch(self, number: int) -> Launch:
        share = self._shares(number)
        scratch = str(self._scratch_of(number)) if share.room is here else None  # another machine has its own disk
        settings = self._settings | share.settings | {"scratch": scratch}
        start = StartMsg(self._service, settings, self._options.log_level, self.metered)
        return Launch(start, self._options.worker_python, share.env, share.room, share.files)

    def clean_up(self, number: int) -> None:
        """After a replica's death, and without touching what the others are writing."""
        for entry in self._scratch_of(number).glob("*"):
            shutil.rmtree(entry, ignore_errors=True)

    def _scratch_of(self, number: int) -> Path:
        return self._scratch if self.single else self._scratch / f"replica-{number}"

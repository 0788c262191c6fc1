"""The full runs that candidates are scored against."""

import os
import tempfile
import weakref

import numpy as np

from impasto.errors import OutputError
from impasto.tune.fidelity import Tracks
from impasto.utils.files import reason


class References:
    """On disk, since each may be a long video. The file has no name, so it vanishes however the process ends."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._starts: list[dict[str, int]] = []

    def append(self, tracks: Tracks) -> None:
        starts = {}
        try:
            for name, values in tracks.items():
                starts[name] = self._file.seek(0, os.SEEK_END)
                np.save(self._file, values)
        except OSError as error:
            cure = "free some space, or set TMPDIR to another place"
            raise OutputError(f"cannot keep a full run in {tempfile.gettempdir()} ({reason(error)}); {cure}") from error
        self._starts.append(starts)

    def __getitem__(self, number: int) -> Tracks:
        tracks = {}
        for name, start in self._starts[number].items():
            self._file.seek(start)
            tracks[name] = np.load(self._file)
        return tracks

"""Uploaded voices, stored in SQLite. A voice's name is only ever a value in a row, never a file name."""

import asyncio
import sqlite3
from collections.abc import Awaitable, Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from impasto.errors import ImpastoError, OutputError
from impasto.server.errors import ApiError
from impasto.server.keys import current_owner
from impasto.utils.files import reason

VERSION = 2
MAX_VOICES = 1000  # for each key
_TABLE = """
CREATE TABLE IF NOT EXISTS voices (
    id TEXT PRIMARY KEY,
    name TEXT NOT NULL,
    consent TEXT NOT NULL,
    ref_text TEXT,
    created_at INTEGER NOT NULL,
    duration REAL NOT NULL,
    sample BLOB NOT NULL, -- a mono WAV file
    owner TEXT NOT NULL, -- the name of the API key that uploaded it
    UNIQUE (owner, name)
);
"""
_UPGRADES = {  # from each earlier format to this one
    0: _TABLE,
    1: f"""
ALTER TABLE voices RENAME TO old_voices;
{_TABLE}
INSERT INTO voices SELECT *, '' FROM old_voices ORDER BY rowid;
DROP TABLE old_voices;
""",
}


class Voice(NamedTuple):
    """An uploaded voice, without its audio sample."""

    id: str
    name: str
    consent: str
    ref_text: str | None
    created_at: int
    duration: float


_COLUMNS = ", ".join(Voice._fields)


class VoiceStore:
    """The database of uploaded voices, in which a caller has only its own. The first upload creates the file."""

    def __init__(self, folder: Path, confirm_folder: Callable[[], Awaitable[None]]) -> None:
        """`confirm_folder` raises if the folder or this file has gone, which must not look like having no voices."""
        self._confirm_folder = confirm_folder
        self._path = folder / "voices.sqlite"
        if self._path.exists():
            with self._open():
                pass

    async def all(self) -> list[Voice]:
        rows = await self._rows(f"SELECT {_COLUMNS} FROM voices WHERE owner = ? ORDER BY rowid")
        return [Voice(*row) for row in rows]

    async def find(self, word: str) -> tuple[Voice, bytes] | None:
        """Return the voice with this name or id, and its sample."""
        rows = await self._rows(f"SELECT {_COLUMNS}, sample FROM voices WHERE owner = ? AND ? IN (id, name)", word)
        return (Voice(*rows[0][:-1]), rows[0][-1]) if rows else None

    async def remove(self, id: str) -> None:
        await self._rows("DELETE FROM voices WHERE owner = ? AND id = ?", id)

    async def add(self, voice: Voice, sample: bytes) -> None:
        await self._confirm_folder()
        await asyncio.to_thread(self._add, current_owner.get(), voice, sample)
        await self._confirm_folder()  # from now on, a new file is watched too

    def _add(self, owner: str, voice: Voice, sample: bytes) -> None:
        with suppress(OSError):  # `_open` reports the cause
            self._path.touch(mode=0o600)
        with self._open() as db:
            db.execute("BEGIN IMMEDIATE")
            if db.execute("SELECT 1 FROM voices WHERE owner = ? AND ? IN (id, name)", (owner, voice.name)).fetchone():
                raise name_taken()
            if db.execute("SELECT count(*) FROM voices WHERE owner = ?", (owner,)).fetchone()[0] >= MAX_VOICES:
                raise ApiError(409, "too_many_voices", f"there is a limit of {MAX_VOICES} voices; delete one")
            db.execute("INSERT INTO voices VALUES (?, ?, ?, ?, ?, ?, ?, ?)", (*voice, sample, owner))

    async def _rows(self, query: str, *values: str) -> list[sqlite3.Row]:
        """Run a query whose first parameter is the owner."""
        owner = current_owner.get()

        def run() -> list[sqlite3.Row]:
            with self._open() as db:
                return db.execute(query, (owner, *values)).fetchall()

        await self._confirm_folder()
        return await asyncio.to_thread(run) if self._path.exists() else []

    @contextmanager
    def _open(self) -> Iterator[sqlite3.Connection]:
        try:
            with closing(sqlite3.connect(self._path, timeout=60)) as db, db:
                db.execute("PRAGMA secure_delete = ON")  # a voice is personal data
                if (version := db.execute("PRAGMA user_version").fetchone()[0]) > VERSION:
                    raise ImpastoError("a newer Impasto stored these voices; upgrade, or give another --state-dir")
                if version < VERSION:
                    upgrade = f"{_UPGRADES[version]} PRAGMA user_version = {VERSION};"
                    db.executescript(f"PRAGMA auto_vacuum = FULL; BEGIN IMMEDIATE; {upgrade} COMMIT;")
                yield db
        except sqlite3.Error as error:
            raise OutputError(f"cannot keep voices ({reason(error)}); check the state folder and its disk") from error


def name_taken() -> ApiError:
    return ApiError(409, "voice_exists", "name: another voice has it; choose another", "name")

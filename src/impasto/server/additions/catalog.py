"""One model's added LoRAs and plans: their names, and how they reach its workers.

A job carries the ids of the additions that it names, and a worker gives it no others. So a worker may hold an addition
before clients can use it, and adding one never changes what a name means for a job that was accepted earlier.
"""

import asyncio
import functools
import time
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from impasto.errors import RequestError
from impasto.server.additions.store import VERSION, AdditionStore, Stored, kind_name
from impasto.server.errors import ApiError, is_shortage, unavailable
from impasto.server.logs import log
from impasto.server.options import AUTO, EXACT, ServeOptions
from impasto.server.pool.placement import file_groups_of
from impasto.server.pool.replica_pool import ReplicaPool
from impasto.server.pool.supervisor import Ask
from impasto.server.protocol import Addition, AddMsg, Data, RemoveMsg

_MAX_DEATHS = 2  # of workers that were loading one addition; the first may have had another cause
_NOT_FOR_GRAPHS = "a stage graph takes no LoRA or plan while it runs; give it when starting the server"


@dataclass(eq=False)
class Entry:
    """An addition and its state in this run of the server."""

    stored: Stored
    is_pending: bool = False  # the workers are still validating it
    is_hidden: bool = False  # a flag has taken its name, so only the jobs that were stored earlier use it
    card: Data | None = None  # its entry in the model card, from the first worker that took it
    fault: str | None = None  # why a worker could not load it; no later one tries
    deaths: int = 0
    jobs: set[asyncio.Task[Any]] = field(default_factory=set)  # the unfinished ones that name it

    @property
    def addition(self) -> Addition:
        return self.stored.addition

    @property
    def error(self) -> str | None:
        """Why new requests cannot use it."""
        return f"another {kind_name(self.addition)} has its name" if self.is_hidden else self.fault


class Catalog:
    """The additions of one model. Everything here runs on the event loop."""

    def __init__(self, names: list[str], options: ServeOptions, settings: Data, store: AdditionStore) -> None:
        """`names` are the model's id and its aliases, and `settings` are those of its workers."""
        self._model, self._store = names[0], store
        self._is_graph, self._is_on_ray = "graph" in settings, options.ray_address is not None
        self._reserved: Mapping[str, Collection[str]] = {
            "lora": settings.get("options", {}).get("lora_nickname", ()),
            "plan": (AUTO, EXACT, *options.plans),
        }
        self._entries: dict[str, Entry] = {}  # by id, the oldest first
        self._changing = asyncio.Lock()
        for stored in store.found:
            if stored.model in names:
                self._restore(stored)

    def entries(self, kind: str) -> list[Entry]:
        return [entry for entry in self._entries.values() if entry.addition.kind == kind and not entry.is_pending]

    def find(self, kind: str, name: str) -> Entry | None:
        return next((entry for entry in self.entries(kind) if entry.addition.name == name), None)

    def cards(self, kind: str) -> list[Data]:
        """Return the model card's entries for those that requests can use."""
        return [entry.card for entry in self.entries(kind) if entry.card and not entry.error]

    def ids_for(self, values: Data) -> list[str]:
        """Return the ids of the additions that a new job names. One that has failed to load is refused."""
        named = [("plan", values["quality"], "quality"), *(("lora", lora["name"], "lora") for lora in values["lora"])]
        ids = []
        for kind, name, param in named:
            if (entry := self.find(kind, name)) and not entry.is_hidden:
                if entry.fault:
                    cause = f"the {kind_name(entry.addition)} {name} no longer loads"
                    raise RequestError(f"{cause}; choose another, or ask an admin to add it again", param)
                ids.append(entry.addition.id)
        return ids

    def hold_until(self, task: asyncio.Task[Any], ids: Collection[str]) -> None:
        """Keep a job's additions from being deleted until its task ends."""
        for entry in filter(None, map(self._entries.get, ids)):
            entry.jobs.add(task)
            task.add_done_callback(entry.jobs.discard)

    async def prepare(self, ask: Ask) -> None:
        """Give a new worker every addition, including those that arrive meanwhile. One that it refuses is left out.

        A temporary fault raises, so that the load is retried: a failed state folder, or no free disk or descriptors.
        """
        sent: set[Entry] = set()
        while entry := next((each for each in self._entries.values() if not (each in sent or each.fault)), None):
            sent.add(entry)
            await self._store.check_folder()
            try:
                entry.card = await self._send(entry, ask)
            except ApiError as error:
                if is_shortage(error):
                    raise
                await self._store.check_folder()  # it may have failed meanwhile
                self._fail(entry, str(error).removeprefix(f"{error.param}: "))
            except EOFError:
                entry.deaths += 1
                if entry.deaths >= _MAX_DEATHS:
                    self._fail(entry, f"{entry.deaths} workers died while loading it")
                raise

    async def add(self, pool: ReplicaPool, addition: Addition, data: bytes | None) -> Entry:
        """Add a LoRA or a plan to every replica, or else to none. `data` is its file, if the server is to keep one."""
        if self._is_graph:
            raise ApiError(400, "not_supported", _NOT_FOR_GRAPHS)
        async with self._changing:
            if self._is_taken(addition):
                remedy = "choose another" + ", or delete that one" * bool(self.find(addition.kind, addition.name))
                raise ApiError(409, "name_in_use", f"name: another {kind_name(addition)} has it; {remedy}", "name")
            try:
                if data is not None:
                    addition = await asyncio.to_thread(self._store.write_copy, addition, data)
                entry = Entry(Stored(VERSION, self._model, time.time(), addition, data is not None), is_pending=True)
                async with pool.resident():
                    self._entries[addition.id] = entry  # from now on, a worker that starts gets it too
                    entry.card = await self._send_to_all(entry, pool)
                await asyncio.to_thread(self._store.save, entry.stored)
            except Exception:
                self._forget(pool, addition.id)
                with suppress(ApiError):
                    await asyncio.to_thread(self._store.delete, addition.id)
                raise
            entry.is_pending = False
        log.info("Added the %s %s", kind_name(addition), addition.name)
        return entry

    async def delete(self, pool: ReplicaPool, kind: str, name: str) -> Entry:
        async with self._changing:
            if (entry := self.find(kind, name)) is None:
                cause = "is built in or comes from a flag" if name in self._reserved[kind] else "has not been added"
                raise ApiError(404, "not_found", f"name: {name[:100]!r} {cause}; see GET /v1/{kind}s", "name")
            if count := sum(not job.done() for job in entry.jobs):
                message = f"name: unfinished jobs ({count}) use {name}; wait for them, or delete them"
                raise ApiError(409, "in_use", message, "name")
            entry.is_pending = True  # so that no job takes it up during the write
            try:
                await asyncio.to_thread(self._store.delete, entry.addition.id)
            finally:
                entry.is_pending = False
            self._forget(pool, entry.addition.id)
        log.info("Deleted the %s %s", kind_name(entry.addition), name)
        return entry

    def _restore(self, stored: Stored) -> None:
        entry = Entry(stored, is_hidden=self._is_taken(stored.addition))
        self._entries[stored.addition.id] = entry
        if self._is_graph:
            self._fail(entry, _NOT_FOR_GRAPHS)
        elif entry.is_hidden:
            self._report(entry)

    def _is_taken(self, addition: Addition) -> bool:
        return addition.name in self._reserved[addition.kind] or self.find(addition.kind, addition.name) is not None

    async def _send_to_all(self, entry: Entry, pool: ReplicaPool) -> Data:
        if pool.state not in ("ok", "asleep"):
            raise unavailable(pool.state)
        ready = [replica for replica in pool.replicas.values() if replica.worker.ready]
        replies = await asyncio.gather(*(self._send(entry, replica.ask) for replica in ready), return_exceptions=True)
        card = None
        for replica, reply in zip(ready, replies, strict=True):
            if not isinstance(reply, BaseException):
                card = reply
            elif replica in pool.replicas.values():  # the autoscaler may have removed it
                raise reply
        if entry.fault:  # in a worker that was starting
            raise RequestError(entry.fault, "path")
        if card is None:
            raise unavailable("restarting")
        return card

    async def _send(self, entry: Entry, ask: Ask) -> Data:
        addition = self._store.locate(entry.stored)
        files = await asyncio.to_thread(file_groups_of, addition) if self._is_on_ray else []
        is_checked = entry.card is not None and not entry.is_pending
        return await ask(files, functools.partial(AddMsg, addition=addition, is_checked=is_checked))

    def _forget(self, pool: ReplicaPool, id: str) -> None:
        self._entries.pop(id, None)
        for replica in pool.replicas.values():
            replica.worker.send(RemoveMsg(id))

    def _fail(self, entry: Entry, fault: str) -> None:
        entry.fault = fault
        if not entry.is_pending:
            self._report(entry)

    def _report(self, entry: Entry) -> None:
        addition = self._store.locate(entry.stored)
        what = f"The {kind_name(addition)} {addition.name}, added to {self._model} from {addition.source},"
        log.error("%s is not served: %s. Restart once that is mended, or delete it", what, entry.fault or entry.error)

"""The server's entry point: it listens, supervises the workers, and drains on a signal."""

import asyncio
import faulthandler
import functools
import gc
import ipaddress
import os
import resource
import signal
import socket
from collections.abc import Sequence
from contextlib import AbstractContextManager, closing, nullcontext, suppress
from pathlib import Path

import uvicorn

from impasto.errors import RequestError
from impasto.server.additions.store import AdditionStore
from impasto.server.app import make_app
from impasto.server.http.connection_limits import ACCEPTS_AT_ONCE, Connections
from impasto.server.http.connections import Connection
from impasto.server.http.context import Context
from impasto.server.http.metrics import HttpMetrics, ServerMetrics
from impasto.server.jobs.checkpoints import CheckpointStore
from impasto.server.jobs.folder import take_over_latest
from impasto.server.jobs.manager import JobManager
from impasto.server.jobs.store import AsyncJobStore, JobStore
from impasto.server.jobs.webhooks import WebhookSender
from impasto.server.keys import Keys
from impasto.server.logs import log, logged_model, start_log
from impasto.server.options import ServeOptions
from impasto.server.outbound import LookupLoop
from impasto.server.pool.autoscaler import Autoscaler
from impasto.server.pool.replica_pool import ReplicaPool
from impasto.server.pool.residency.manager import ResidencyManager
from impasto.server.pool.residency.pool import SwappablePool
from impasto.server.served_model import ModelSpec, ServedModel, naming_errors
from impasto.server.upload_budget import UploadBudget
from impasto.server.voices import VoiceStore
from impasto.utils import malloc
from impasto.utils.files import reason

_LISTEN_QUEUE = 2048


def serve(options: ServeOptions, specs: Sequence[ModelSpec]) -> None:
    """Serve the models until a signal."""
    start_log(options.log_level)
    if not faulthandler.is_enabled():
        faulthandler.enable(2)  # a native crash prints the Python stacks to the log
    keys = Keys(options)
    _raise_socket_limit()
    malloc.use_one_arena()
    connections, uploads = Connections(options, [spec.options for spec in specs]), UploadBudget(options.upload_bytes)
    with _listen(options.host, options.port) as listener:
        folder = _state_folder(options, specs, listener.getsockname()[1])
        store = JobStore(folder, options.recover_jobs, has_named_keys=bool(options.api_keys or options.admin_key))
        with (
            closing(AsyncJobStore(store, options.retention_hours, options.retention_gb)) as storage,
            closing(CheckpointStore(folder, options.max_checkpoint_gb)) as checkpoints,
        ):
            names = [name for spec in specs for name in spec.stored_names]
            additions = AdditionStore(folder, names, storage.confirm)
            models = [ServedModel(spec, keys, additions, len(specs) > 1 or options.caps_memory) for spec in specs]
            metrics = ServerMetrics(models)
            metrics.registry.register(HttpMetrics(connections, uploads))
            metrics.registry.register(checkpoints)
            hosts, hours = options.allowed_webhook_hosts, options.webhook_retry_hours
            metrics.registry.register(webhooks := WebhookSender(storage, hosts, keys.webhook_secret, hours))
            voices = VoiceStore(folder, storage.confirm)
            jobs = JobManager(models, storage, uploads, checkpoints)
            context = Context(models, options, keys, storage, jobs, metrics, voices, webhooks)
            with asyncio.Runner(loop_factory=LookupLoop) as runner:
                runner.run(_Server(context, listener, connections).run_until_stopped())


class _Server(uvicorn.Server):
    def __init__(self, context: Context, listener: socket.socket, connections: Connections) -> None:
        self._context = context
        self._listener = listener
        self._loopback = ipaddress.ip_address(listener.getsockname()[0]).is_loopback
        self._signals: asyncio.Queue[None] = asyncio.Queue()
        self._failure: BaseException | None = None
        config = uvicorn.Config(
            make_app(context, self._loopback),
            http=functools.partial(Connection, peers=connections),  # type: ignore[arg-type]
            backlog=ACCEPTS_AT_ONCE,
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            server_header=False,
            timeout_keep_alive=75,  # longer than clients and balancers keep an idle connection, so that they close it
            timeout_graceful_shutdown=10,
        )
        super().__init__(config)

    async def run_until_stopped(self) -> None:
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self._signals.put_nowait, None)
        if self._context.options.api_keys:
            asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, self._context.keys.reload)
        gc.freeze()  # or each collection after an upload would walk the libraries' objects
        if resumed := self._context.jobs.resume():
            log.info("Resuming %d unfinished jobs", resumed)
        await self.serve([self._listener])
        if self._failure:
            raise self._failure

    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return nullcontext()

    async def main_loop(self) -> None:
        """Replace uvicorn's loop, which wakes ten times a second, with the server's own tasks."""
        self._listener.listen(_LISTEN_QUEUE)  # asyncio has set it to the number that it accepts at once
        models = self._context.models
        tasks = [
            *(asyncio.create_task(self._supervise(model)) for model in models),
            *(asyncio.create_task(_autoscale(model)) for model in models if _has_autoscaler(model)),
            asyncio.create_task(self._context.storage.expire_forever()),
            asyncio.create_task(self._context.webhooks.run()),
            asyncio.create_task(self._drain_on_signal()),
        ]
        if pools := {model.pool: model.options for model in models if isinstance(model.pool, SwappablePool)}:
            tasks.append(asyncio.create_task(ResidencyManager(self._context.options, pools).run()))
        ended, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        self._failure = ended.pop().exception()
        for model in models:
            model.pool.close()
        await self._context.jobs.close()
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _supervise(self, model: ServedModel) -> None:
        logged_model.set(model.label)
        model.pool.on_open = functools.partial(self._announce, model)
        with naming_errors(model.label):
            await model.pool.supervise()

    async def _drain_on_signal(self) -> None:
        await self._signals.get()
        pools = [model.pool for model in self._context.models]
        unfinished = sum(pool.unfinished for pool in pools)
        waiting = f" once the unfinished jobs ({unfinished}) are done. A second signal stops at once"
        log.info("Stopping%s", waiting if unfinished else "")
        waits = [_drain(pools, self._context.options.drain_timeout), self._signals.get()]
        _, pending = await asyncio.wait(map(asyncio.ensure_future, waits), return_when=asyncio.FIRST_COMPLETED)
        for task in pending:
            task.cancel()

    def _announce(self, model: ServedModel) -> None:
        host, port = self._listener.getsockname()[:2]
        log.info("Serving %s at http://%s:%d", model.name, f"[{host}]" if ":" in host else host, port)
        if model is self._context.models[0] and not self._loopback and not self._context.options.needs_key:
            log.warning("Anyone who can reach this address can use the server; set --api-key")


def _state_folder(options: ServeOptions, specs: Sequence[ModelSpec], port: int) -> Path:
    """Return the state folder. With --models its default is named for the file, which an edit does not change."""
    folder = options.folder_for(options.models.stem if options.models else specs[0].name, port)
    if options.models and not os.path.exists(folder):  # one of its models may have been served alone on this port
        take_over_latest((options.folder_for(name, port) for spec in specs for name in spec.stored_names), folder)
    return folder


def _has_autoscaler(model: ServedModel) -> bool:
    return model.pool.specs.min_replicas < model.pool.specs.max_replicas


async def _autoscale(model: ServedModel) -> None:
    logged_model.set(model.label)
    await Autoscaler(model.pool, model.options.scale_down_delay).run()


async def _drain(pools: Sequence[ReplicaPool], timeout: float) -> None:
    await asyncio.gather(*(pool.drain(timeout) for pool in pools))


def _raise_socket_limit() -> None:
    """Raise the limit on open files, since each waiting client takes one and each replica a few."""
    with suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)


def _listen(host: str, port: int) -> socket.socket:
    """Bind the port before the model loads, so that a port in use is reported at once."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    except (OSError, UnicodeError) as error:
        raise RequestError(f"cannot find {host} ({reason(error)}); give an address of this machine", "host") from error
    listener = socket.socket(family, kind, protocol)  # asyncio turns Nagle's delay off only if the protocol is named
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
        listener.listen()
    except OSError as error:
        listener.close()
        raise RequestError(f"cannot listen on {host}:{port} ({reason(error)}); choose another", "port") from error
    return listener

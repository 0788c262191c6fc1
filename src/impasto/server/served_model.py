"""One of a server's models: what the command line says of it, and its parts while the server runs."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from impasto.errors import ImpastoError, RequestError
from impasto.server.additions.catalog import Catalog
from impasto.server.additions.store import AdditionStore
from impasto.server.errors import unavailable
from impasto.server.keys import Keys
from impasto.server.options import ServeOptions
from impasto.server.pool.fair_share import FairShare
from impasto.server.pool.metrics import Metrics
from impasto.server.pool.placement import PlacementOf, ReplicaSpecs
from impasto.server.pool.replica_pool import ReplicaPool
from impasto.server.pool.residency.metrics import ResidencyMetrics
from impasto.server.pool.residency.pool import SwappablePool
from impasto.server.protocol import Data
from impasto.server.tasks import MEDIA_TASKS, TASK_OF_OUTPUT
from impasto.utils.problems import Problems


@dataclass(frozen=True)
class ModelSpec:
    """All that the server needs to start a model."""

    name: str
    options: ServeOptions  # the server's, with this model's own aliases, plans, limits and replicas
    service: str  # the "module:name" that the worker calls with `settings`
    settings: Data
    tasks: frozenset[str]  # that it may serve; a diffusion model's card narrows them once it has loaded
    placement_of: PlacementOf
    own_server_name: str | None = None  # with --models, what a server of this model alone would call it

    @property
    def names(self) -> list[str]:
        """The model's id, then its aliases."""
        return list(dict.fromkeys([self.name, *self.options.model_alias]))

    @property
    def stored_names(self) -> list[str]:
        """The names under which the model's jobs may be stored, as it may have been renamed or served alone."""
        return [*self.names, *filter(None, [self.own_server_name])]


class ServedModel:
    """A model of a running server, with its own replicas, queue, metrics, additions and default LoRAs."""

    def __init__(self, spec: ModelSpec, keys: Keys, additions: AdditionStore, shares_devices: bool) -> None:
        self.spec = spec
        self.name, self.names, self.options = spec.name, spec.names, spec.options
        self.label = spec.name if spec.options.models else None  # logs and metrics name it only with --models
        settings = spec.settings | {
            "name": self.name,
            "label": self.label,
            "limits": self.options.limits,
            "stall_timeout": self.options.stall_timeout,
        }
        self.additions = Catalog(spec.stored_names, self.options, settings, additions)
        replicas = ReplicaSpecs(self.options, spec.service, settings, spec.placement_of, self.additions.prepare)
        fair_share = FairShare(keys.named) if self.options.api_keys else None
        if shares_devices and self.is_graph and spec.tasks & MEDIA_TASKS:
            replicas.metered = True  # a swap cannot take a backlog back from a graph, which begins every job at once
        pool_class = SwappablePool if shares_devices else ReplicaPool
        self.pool = pool_class(replicas, self.options.max_queue_size, self.options.stall_timeout, fair_share=fair_share)
        self.metrics = Metrics(self.pool)
        if isinstance(self.pool, SwappablePool):
            self.metrics.registry.register(ResidencyMetrics(self.pool))
        self.chosen_loras: list[Data] | None = None  # set by /v1/set_lora, in place of the command line's

    @property
    def description(self) -> Data:
        """The worker's part of the model card, with the additions. It raises a 503 until the model has loaded."""
        if (card := self.pool.description) is None:
            raise unavailable(self.pool.state)
        added = {"loras": self.additions.cards("lora"), "plans": self.additions.cards("plan")}
        return card | {key: [*card.get(key, ()), *entries] for key, entries in added.items() if entries}

    @property
    def default_loras(self) -> list[Data]:
        if self.chosen_loras is not None:
            return self.chosen_loras
        return [lora for lora in self.description.get("loras", []) if lora["scale"]]

    @property
    def is_graph(self) -> bool:
        return "graph" in self.spec.settings

    @property
    def tasks(self) -> frozenset[str]:
        """The tasks that the model serves. Until its kind of output is known, these include every kind."""
        if task := TASK_OF_OUTPUT.get((self.pool.description or {}).get("output", "")):
            return self.spec.tasks - MEDIA_TASKS | {task}
        return self.spec.tasks


@contextmanager
def naming_errors(name: str | None) -> Iterator[None]:
    """Make the block's errors name a model of the --models file, and the key at fault, as `models.NAME.KEY`."""
    try:
        yield
    except (ImpastoError, OSError) as error:
        if name is None:
            raise
        if not isinstance(error, RequestError):
            raise ImpastoError(f"models.{name}: {error}") from error
        found, named = Problems(), Problems()
        found.add(error)
        for each in found.errors:
            key = f".{each.field.removeprefix('--').replace('-', '_')}" if each.field else ""
            named.add(RequestError(each.reason, f"models.{name}{key}"))
        named.raise_all()

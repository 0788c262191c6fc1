"""What each model needs of each device, and how the devices' memory is divided among the models."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cached_property

from rich.filesize import decimal

from impasto.errors import ModelError
from impasto.server.pool.residency.policy import Resources
from impasto.server.protocol import RAY_CPUS, RAY_GPUS, MemoryUse, Survey

HOST = "host"
IN_HOST_MEMORY = ("cpu", "mps")  # the devices that have no memory of their own
_UNLIMITED = 2**62
_MAX_COMBINATIONS = 2**12


class ModelNeeds:
    """One model's needs, estimated at first and measured once it has loaded."""

    def __init__(self, survey: Survey, min_replicas: int, is_pinned: bool, is_host_capped: bool = False) -> None:
        self.use: MemoryUse = survey.use
        self.is_pinned = is_pinned
        self.is_measured = False
        self._is_host_capped = is_host_capped
        self.needs_whole_cluster = False  # its bundles found no node beside the other models'
        self.found_no_node = False  # even with the whole cluster
        self.ceiling: dict[str, int] = {}  # the most that it can have: the capacity, less that of pinned models
        self.share = survey.use.working  # the working memory that it has whenever it is resident
        self.devices = survey.devices  # by replica
        self.first_replicas, self.all_replicas = range(min_replicas), range(len(survey.devices))
        self.estimate = self.total(self.first_replicas, self.share)  # before any load, as if it had its devices alone

    @property
    def is_on_ray(self) -> bool:
        return RAY_CPUS in self.devices[0]

    @property
    def awaits_nodes(self) -> bool:
        """Whether its first load must wait for the cluster to grow. It keeps nothing from other models meanwhile."""
        if not self.is_on_ray or self.is_measured:
            return False
        return self.found_no_node or not self.total([0], 0) <= Counter(self.ceiling)

    def total(self, replicas: Iterable[int], working: int, unknown: int = 0) -> Resources:
        """Return what these replicas take with so much working memory. `unknown` stands for unmeasured weights."""
        total: Resources = Counter()
        for number in replicas:
            total[HOST] += self.use.host
            for device, weights in zip(self.devices[number], self.use.weights, strict=True):
                for resource in _resources_of(device):
                    total[resource] += unknown if weights is None else weights + working
        return +total

    def resident(self, replicas: Iterable[int], working: int) -> Resources:
        """Return the room to give these replicas. A model that may need more than there is gets all of it."""
        if self.awaits_nodes:
            return Counter()
        total = self.total(replicas, working, unknown=_UNLIMITED)
        if None in self.use.weights and not self._is_host_capped:  # the host can page, so small neighbours may stay
            total[HOST] = min(total[HOST], self.ceiling[HOST] // 2)
        if self.needs_whole_cluster:
            total |= Counter(dict.fromkeys((RAY_CPUS, RAY_GPUS), _UNLIMITED))
        return +Counter({name: min(size, self.ceiling.get(name, size)) for name, size in total.items()})

    def asleep(self, replicas: Iterable[int]) -> Resources | None:
        if (left := self.use.asleep) is None:
            return None
        total: Resources = Counter()
        for number in replicas:
            total[HOST] += self.use.host_asleep
            total.update(dict.fromkeys(self.devices[number], left))
        return +total

    def has_room_for(self, replicas: Iterable[int]) -> bool:
        """Whether these replicas fit with no other model. A cluster may grow for them."""
        total = self.total(replicas, self.share)
        return self.is_on_ray or all(size <= self.ceiling.get(name, size) for name, size in total.items())

    def device_bytes(self, replica: int) -> int:
        """Return the most that a replica can have on each of its devices, which others of the model may share."""
        replicas = {*self.first_replicas, replica}
        ranks = Counter(name for each in replicas for device in self.devices[each] for name in _resources_of(device))
        own = [name for device in self.devices[replica] for name in _resources_of(device)]
        return min((self.ceiling.get(name, _UNLIMITED) // ranks[name] for name in own), default=_UNLIMITED)

    @cached_property
    def offload_bytes(self) -> int:
        """The memory budget from which workers choose offload. It is fixed, since only the first load is measured."""
        return min(map(self.device_bytes, self.first_replicas))

    def check(self, limits: Mapping[str, int], flags: Mapping[str, str], has_pinned_neighbours: bool = False) -> None:
        """Raise if the weights alone exceed the limits. `flags` names the option that set each limit, if one did."""
        if self.is_on_ray:  # the cluster may grow
            return
        for name, size in self.total(self.first_replicas, 0).items():
            # Weights that exceed the host's memory are paged from the disk, as they are for a single model.
            if size > (limit := limits.get(name, size)) and (name != HOST or name in flags):
                beside = " beside the pinned models" if has_pinned_neighbours else ""
                remedy = f"raise {flags[name]}" if name in flags else "quantize it, or give it another device"
                cause = f"it needs {decimal(size)} of {name} memory, and has {decimal(limit)}{beside}; {remedy}"
                raise ModelError(f"the model can never fit, as {cause}")


def divide(capacity: Mapping[str, int], models: Sequence[ModelNeeds]) -> None:
    """Set each model's ceiling and share.

    A model's share lets it batch in the memory that stays free whichever models are resident beside it. So shares
    never keep apart two models that would otherwise fit, and no two models count on the same free memory.
    """
    for model in models:
        model.share = model.use.working
    _set_ceilings(capacity, models)
    least = {model: _least(model) for model in models}
    # A pinned model's share is lost to the others for good, so it must not take what they have saved by offloading.
    estimated = {model: least[model] | (model.estimate & Counter(model.ceiling)) for model in models}
    for model in models:
        cases = [least, estimated | {model: least[model]}] if model.is_pinned else [least]
        names = least[model].keys() & capacity.keys()
        spare = min((_spare(model, name, capacity, sizes) for name in names for sizes in cases), default=0)
        model.share = max(model.share, min(model.use.batch, model.share + spare))
    _set_ceilings(capacity, models)


def oversubscribed(capacity: Mapping[str, int], models: Iterable[ModelNeeds]) -> set[str]:
    """Return the resources that are too small for all the models to be resident at once."""
    total: Resources = sum((model.resident(model.first_replicas, model.share) for model in models), Counter())
    return {name for name, size in total.items() if size > capacity.get(name, size)}


def _set_ceilings(capacity: Mapping[str, int], models: Collection[ModelNeeds]) -> None:
    for model in models:
        pinned = [other for other in models if other.is_pinned and other.is_measured and other is not model]
        taken: Resources = sum((other.total(other.all_replicas, other.share) for other in pinned), Counter())
        model.ceiling = {name: max(0, size - taken[name]) for name, size in capacity.items()}


def _least(model: ModelNeeds) -> Resources:
    """Return what a model takes of each device that it may use, with the fewest replicas that use it."""
    first, every = (model.resident(each, model.use.working) for each in (model.first_replicas, model.all_replicas))
    return Counter({**every, **first})


def _spare(model: ModelNeeds, name: str, capacity: Mapping[str, int], least: Mapping[ModelNeeds, Resources]) -> int:
    """Return a rank's part of what is free in the fullest combination of models that includes this one."""
    replicas = model.first_replicas if name in model.total(model.first_replicas, 1) else model.all_replicas
    if not (ranks := model.total(replicas, 1)[name] - model.total(replicas, 0)[name]):
        return _UNLIMITED  # its working memory is elsewhere
    sums = {least[model][name]}
    for other in least.keys() - {model}:
        sizes = {least[other][name], (other.asleep(other.first_replicas) or Counter())[name]}
        sums |= {total + size for total in sums for size in sizes if total + size <= capacity[name]}
        if len(sums) > _MAX_COMBINATIONS:  # one of so many is sure to be nearly full
            return 0
    return (capacity[name] - max(sums)) * least[model][name] // max(sums) // ranks


def _resources_of(device: str) -> tuple[str, ...]:
    return (device, HOST) if device in IN_HOST_MEMORY else (device,)

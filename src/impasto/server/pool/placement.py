"""Placement: how many replicas a server has, and which GPUs, threads or Ray resources each one gets."""

import functools
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from impasto.errors import RequestError
from impasto.graph.config.plan import PlacementPlan
from impasto.models.lora.file import peft_config_of
from impasto.options import ATTACHMENTS, ModelOptions
from impasto.runtime.host import threads_each
from impasto.runtime.ray.connection import connect
from impasto.server.file_sync import FileGroup
from impasto.server.logs import log, start_log
from impasto.server.options import EXACT, ServeOptions
from impasto.server.pool.supervisor import Launch, Placement, Prepare
from impasto.server.protocol import RAY_CPUS, RAY_GPUS, Addition, Data, StartMsg

_WEIGHT_FILES = ("transformer_weights_path", "text_encoder_path", "vae_path", "tiny_decoder", *ATTACHMENTS)
# Weights are too large to send to a Ray node, and code may import other files. Every node must have these paths.
_NEVER_SENT = ("model_path", "base_model", "code_path", "accelerator_path", "upsampler_path", *_WEIGHT_FILES)

PlacementOf = Callable[[int], Placement]  # by the replica's number


class ReplicaSpecs:
    """The number of replicas, and how to launch the worker of each."""

    def __init__(
        self,
        options: ServeOptions,
        service: str,
        settings: Data,
        placement_of: PlacementOf,
        prepare: Prepare | None = None,
    ) -> None:
        self.min_replicas, self.max_replicas = options.replicas
        self.single = self.max_replicas == 1
        self.pooled = not self.single or options.ray_address is not None  # if so, a death is retried unseen
        # The load balancer limits in-flight jobs to share them among engines, or to share any worker among keys.
        self.metered = (not self.single and "graph" not in settings) or options.api_keys is not None
        self._options, self._service, self._settings, self._placement_of = options, service, settings, placement_of
        self._prepare = prepare

    def launch(self, number: int) -> Launch:
        placement = self._placement_of(number)
        settings = self._settings | placement.settings
        start = StartMsg(self._service, settings, self._options.log_level, self.metered)
        return Launch(start, self._options.worker_python, placement, self._prepare)


def one_replica(model: ModelOptions, options: ServeOptions) -> ModelOptions:
    """Return one replica's load options. num_gpus and gpu_ids are totals over the largest number of replicas."""
    if options.ray_address and (model.gpu_ids or ":" in model.device):
        cause = "cannot choose a GPU on Ray, which hands them out"
        raise RequestError(f"{cause}; give --device cuda and --num-gpus", "gpu_ids" if model.gpu_ids else "device")
    if (replicas := options.replicas[1]) == 1 or not (model.num_gpus or model.gpu_ids):
        return model
    field, (ranks, rest) = "num_gpus" if model.num_gpus else "gpu_ids", divmod(model.ranks, replicas)
    if rest:
        cause = f"gives {model.ranks} in all, which {replicas} replicas cannot share evenly"
        raise RequestError(f"{cause}; give a multiple of {replicas}", field)
    try:
        return ModelOptions.parse(model.given() | {"num_gpus": ranks, "gpu_ids": None})
    except RequestError as error:
        raise RequestError(f"divided among {replicas} replicas, it {error.reason}", field) from None


def place_engine(model: ModelOptions, gpu_ids: list[int] | None, options: ServeOptions, settings: Data) -> PlacementOf:
    """Place the replicas of an engine. `model` describes one replica, and `gpu_ids` lists the GPUs of all."""
    if options.ray_address:
        placement = _on_ray(options.ray_address, model, options, settings)
        return lambda _: placement
    if (replicas := options.replicas[1]) == 1:
        return lambda _: Placement()
    ranks = model.ranks
    env = {"OMP_NUM_THREADS": str(threads_each(replicas * ranks))}
    gpus = gpu_ids or list(range(replicas * ranks))
    # Only the worker can tell whether there are GPUs.
    machine = {"needed": max(gpus) + 1, "field": "gpu_ids" if gpu_ids else options.replicas_field}
    return lambda number: Placement({"gpus": machine | {"own": gpus[number * ranks :][:ranks]}}, env)


def place_graph(plan: PlacementPlan, options: ServeOptions) -> PlacementOf:
    """Place the replicas of a graph, which numbers GPUs from 0 and so sees only its own. On Ray it places itself."""
    if options.max_replicas:
        raise RequestError("follows an engine's queue, which a graph does not have; give --dp-size", "max_replicas")
    if options.ray_address or (replicas := options.dp_size or 1) == 1:
        return lambda _: Placement()
    env = {"OMP_NUM_THREADS": str(threads_each(replicas * len(plan.processes)))}
    if not (span := max(plan.gpus, default=-1) + 1):
        return lambda _: Placement(env=env)
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(replicas * span)))).split(",")
    if len(visible) < replicas * span:
        cause = f"needs {span} GPUs for each of {replicas} replicas, and CUDA_VISIBLE_DEVICES names too few"
        raise RequestError(f"{cause}; lower it", "dp_size")
    return lambda number: Placement(env=env | {"CUDA_VISIBLE_DEVICES": ",".join(visible[number * span :][:span])})


def _on_ray(address: str, model: ModelOptions, options: ServeOptions, settings: Data) -> Placement:
    cluster, cpus, device = connect(address), options.ray_cpus or 1, model.device
    if device == "auto":
        device = "cuda" if any(node.get("GPU") for node in cluster.resources()) else "cpu"
    start_log(options.log_level)
    log.info("On Ray, a replica has %d ranks, each with %d CPUs and device %s", model.ranks, cpus, device)
    load = settings["options"] | {"device": device}
    # A LoRA would be sent to the first rank only, at a path that the nodes of the other ranks lack.
    unsent = {*_NEVER_SENT, *(["lora_path"] if model.ranks > 1 else [])}
    for name in load.keys() & unsent:  # a node's working directory differs
        load[name] = [*map(_absolute, load[name])] if isinstance(load[name], list) else _absolute(load[name])
    reserve = functools.partial(cluster.reserve, model.ranks, cpus, int(device == "cuda"))
    sent = settings | {"options": {name: value for name, value in load.items() if name not in unsent}}
    resources = {RAY_CPUS: model.ranks * cpus, RAY_GPUS: model.ranks * (device == "cuda")}
    return Placement({"options": load}, reserve=reserve, resources=resources, files=list(_file_groups(sent)))


def _absolute(name: str) -> str:
    if not os.path.exists(name) and (pair := re.fullmatch(r"(\w+)=(.+)", name)):  # a component and its file
        return f"{pair[1]}={_absolute(pair[2])}"
    return os.path.abspath(name) if name != "demo" and os.path.exists(name) else name


def file_groups_of(addition: Addition) -> list[FileGroup]:
    """Return what a worker on Ray must be sent for an addition, which is the same as if a flag had named it."""
    if addition.kind == "plan":
        groups = _file_groups({"options": {}, "plans": {addition.name: addition.source}})
    else:
        load = {"lora_path": [addition.source], "lora_weight_name": [addition.weight_name]}
        groups = _file_groups({"options": load, "plans": {}})
    return [group._replace(addition_id=addition.id) for group in groups]


def _file_groups(settings: Data) -> Iterator[FileGroup]:
    """Yield the plans and LoRAs to send. The worker looks for any that this machine lacks on the hub or its disk."""
    load = settings["options"]
    named: dict[tuple[str | int, ...], object] = {
        **{("plans", name): file for name, file in settings["plans"].items() if file != EXACT},
        **{("options", name): load.get(name) for name in ("cache_plan", "cache_dit_config")},
        **{("options", "lora_path", index): source for index, source in enumerate(load.get("lora_path", ()))},
    }
    for keys, source in named.items():
        if not isinstance(source, str):
            continue
        path = Path(os.path.abspath(os.path.expanduser(source)))
        if os.path.isfile(path) and "lora_path" in keys[1:-1]:
            yield FileGroup(keys, path, _with_configs([path]), path.parent.parent)  # its folder may name an expert
        elif os.path.isfile(path):
            yield FileGroup(keys, path, [path], path.parent)
        elif os.path.isdir(path) and isinstance(index := keys[-1], int):
            chosen = [path / name for name in load.get("lora_weight_name", [])[index : index + 1] if name]
            found = (Path(os.path.abspath(file)) for file in chosen or sorted(path.glob("*.safetensors")))
            if files := [file for file in found if file.is_file() and file.is_relative_to(path)]:
                yield FileGroup(keys, path, _with_configs(files), path.parent)


def _with_configs(loras: list[Path]) -> list[Path]:
    return [*loras, *filter(None, map(peft_config_of, loras))]

"""Dividing a machine or a Ray cluster among a server's replicas."""

import functools
import os
import re
from collections.abc import Iterator
from pathlib import Path

from impasto.errors import RequestError
from impasto.graph.config.plan import PlacementPlan
from impasto.models.lora.file import peft_config_of
from impasto.options import ModelOptions
from impasto.runtime.cores import threads_each
from impasto.runtime.ray.connection import connect
from impasto.server.file_sync import FileGroup
from impasto.server.logs import log, start_log
from impasto.server.options import EXACT, ServeOptions
from impasto.server.pool.layout import Share, Shares
from impasto.server.pool.rooms import on_ray
from impasto.server.protocol import Data

_WEIGHT_FILES = ("transformer_weights_path", "text_encoder_path", "vae_path")
_TOO_LARGE_TO_SEND = ("model_path", "base_model", "code_path", "upsampler_path", *_WEIGHT_FILES)


def one_replica(model: ModelOptions, options: ServeOptions) -> ModelOptions:
    """num_gpus and gpu_ids are of all the replicas together, when there are the most."""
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


def engine_shares(model: ModelOptions, gpu_ids: list[int] | None, options: ServeOptions, settings: Data) -> Shares:
    """`model` is one replica's, and `gpu_ids` are those of all."""
    if options.ray_address:
        share = _on_ray(options.ray_address, model, options, settings)
        return lambda _: share
    if (replicas := options.replicas[1]) == 1:
        return lambda _: Share()
    ranks = model.ranks
    env = {"OMP_NUM_THREADS": str(threads_each(replicas * ranks))}
    gpus = gpu_ids or list(range(replicas * ranks))
    # Only the worker can tell whether there are GPUs.
    machine = {"needed": max(gpus) + 1, "field": "gpu_ids" if gpu_ids else options.replicas_field}
    return lambda number: Share({"gpus": machine | {"own": gpus[number * ranks :][:ranks]}}, env)


def graph_shares(plan: PlacementPlan, options: ServeOptions) -> Shares:
    """A graph numbers its GPUs from 0, so each replica is shown only its own. On Ray it places its own stages."""
    if options.max_replicas:
        raise RequestError("follows an engine's queue, which a graph does not have; give --dp-size", "max_replicas")
    if options.ray_address or (replicas := options.dp_size or 1) == 1:
        return lambda _: Share()
    env = {"OMP_NUM_THREADS": str(threads_each(replicas * len(plan.processes)))}
    if not (span := max(plan.gpus, default=-1) + 1):
        return lambda _: Share(env=env)
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(replicas * span)))).split(",")
    if len(visible) < replicas * span:
        cause = f"needs {span} GPUs for each of {replicas} replicas, and CUDA_VISIBLE_DEVICES names too few"
        raise RequestError(f"{cause}; lower it", "dp_size")
    return lambda number: Share(env=env | {"CUDA_VISIBLE_DEVICES": ",".join(visible[number * span :][:span])})


def _on_ray(address: str, model: ModelOptions, options: ServeOptions, settings: Data) -> Share:
    cluster, cpus, device = connect(address), options.ray_cpus or 1, model.device
    if device == "auto":
        device = "cuda" if any(node.get("GPU") for node in cluster.resources()) else "cpu"
    start_log(options.log_level)
    log.info("On Ray, a replica has %d ranks, each with %d CPUs and device %s", model.ranks, cpus, device)
    load = settings["options"] | {"device": device}
    # Only the first rank would get a LoRA that was sent, at a path that the other ranks' nodes do not have.
    unsent = {*_TOO_LARGE_TO_SEND, *(["lora_path"] if model.ranks > 1 else [])}
    for name in load.keys() & unsent:  # a node has another working folder
        load[name] = [*map(_anchored, load[name])] if isinstance(load[name], list) else _anchored(load[name])
    room = functools.partial(on_ray, cluster, model.ranks, cpus, int(device == "cuda"))
    sent = settings | {"options": {name: value for name, value in load.items() if name not in unsent}}
    return Share({"options": load}, room=room, files=list(_file_groups(sent)))


def _anchored(name: str) -> str:
    if not os.path.exists(name) and (pair := re.fullmatch(r"(\w+)=(.+)", name)):  # a component and its file
        return f"{pair[1]}={_anchored(pair[2])}"
    return os.path.abspath(name) if name != "demo" and os.path.exists(name) else name


def _file_groups(settings: Data) -> Iterator[FileGroup]:
    """What is not on this machine is left for the worker to find, on the hub or on its own disk."""
    load = settings["options"]
    named: dict[tuple[str | int, ...], object] = {
        **{("plans", name): file for name, file in settings["plans"].items() if file != EXACT},
        **{("options", name): load.get(name) for name in ("cache_plan", "cache_dit_config")},
        **{("options", "lora_path", index): source for index, source in enumerate(load.get("lora_path", ()))},
    }
    for at, source in named.items():
        if not isinstance(source, str):
            continue
        path = Path(os.path.abspath(os.path.expanduser(source)))
        if os.path.isfile(path) and "lora_path" in at[1:-1]:
            yield FileGroup(at, path, _with_settings([path]), path.parent.parent)  # its folder may name an expert
        elif os.path.isfile(path):
            yield FileGroup(at, path, [path], path.parent)
        elif os.path.isdir(path) and isinstance(index := at[-1], int):
            chosen = [path / name for name in load.get("lora_weight_name", [])[index : index + 1] if name]
            found = (Path(os.path.abspath(file)) for file in chosen or sorted(path.glob("*.safetensors")))
            if files := [file for file in found if file.is_file() and file.is_relative_to(path)]:
                yield FileGroup(at, path, _with_settings(files), path.parent)


def _with_settings(loras: list[Path]) -> list[Path]:
    return [*loras, *filter(None, map(peft_config_of, loras))]

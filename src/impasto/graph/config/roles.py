"""Per-role overrides, such as `talker_gpu=1`. A role is a stage's name, or an alias in `GraphConfig.roles`."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import Field

from impasto.errors import RequestError, suggestion
from impasto.graph.config.fields import Index
from impasto.graph.config.graph_config import GraphConfig, merged
from impasto.utils.schema import Float, Int, Schema


class RoleSettings(Schema):
    """The settings that can be overridden for one role, each as `<role>_<setting>`."""

    gpu: Index | Annotated[list[Index], Field(min_length=1)] | None = None
    tp_size: Int | None = Field(default=None, ge=1)
    memory_fraction: Float | None = Field(default=None, gt=0, le=1)
    mem_fraction_static: Float | None = Field(default=None, gt=0, lt=1)
    encoder_mem_reserve: Float | None = Field(default=None, ge=0, lt=1)
    worker_python: str | None = Field(default=None, min_length=1)


def apply_role_overrides(config: GraphConfig, overrides: Mapping[str, object]) -> GraphConfig:
    if not overrides:
        return config
    values = config.as_given()
    stages = {stage["name"]: stage for stage in values["stages"]}
    roles = {name: name for name in stages} | {role: name for role, name in config.roles.items() if name in stages}
    keys = {f"{role.replace('-', '_')}_{field}": (role, field) for role in roles for field in RoleSettings.model_fields}
    by_role: dict[str, dict[str, object]] = {}
    for key, value in overrides.items():
        if key not in keys:
            otherwise = f"give a field of the graph, or ROLE_SETTING with a role of: {', '.join(roles)}"
            hint = suggestion(key, [*keys, *type(config).model_fields], otherwise)
            raise RequestError(f"no such option; {hint}", key)
        role, field = keys[key]
        by_role.setdefault(role, {})[field] = value
    for role, given in by_role.items():
        try:
            stages[roles[role]] = _apply_to_stage(stages[roles[role]], RoleSettings.parse(given))
        except RequestError as error:
            raise RequestError(error.reason, f"{role}_{error.field}") from None
    return config.parse(values | {"stages": list(stages.values())})


def _apply_to_stage(stage: dict[str, Any], settings: RoleSettings) -> dict[str, Any]:
    gpu, runtime = stage["gpu"] if settings.gpu is None else settings.gpu, stage["runtime"]
    size = settings.tp_size or (len(gpu) if isinstance(gpu, list) else stage["tp_size"] if gpu is None else 1)
    total = settings.memory_fraction or runtime["resources"]["total_gpu_memory_fraction"]
    static = settings.mem_fraction_static or runtime["sglang_server_args"]["mem_fraction_static"]
    if settings.encoder_mem_reserve:
        fraction = static or total or 1.0
        static = round(fraction - settings.encoder_mem_reserve, 9)
        if static <= 0:
            raise RequestError(f"leaves nothing of the stage's share of {fraction:g}; lower it", "encoder_mem_reserve")
    runtime = {"resources": {"total_gpu_memory_fraction": total}, "sglang_server_args": {"mem_fraction_static": static}}
    stage = stage | {"worker_python": settings.worker_python or stage["worker_python"]}
    return merged(stage, {"gpu": gpu, "tp_size": size, "parallelism": {"tp": size}, "runtime": runtime})

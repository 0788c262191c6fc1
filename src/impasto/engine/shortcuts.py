"""The ways that a run may skip work, made afresh for each run from its resolved request."""

from impasto.accelerators.block_cache.cache import BlockCache
from impasto.accelerators.block_cache.settings import BlockConfig, block_config
from impasto.accelerators.forecast.forecast import Forecast, PlannedForecast
from impasto.errors import RequestError
from impasto.models.checkpoint import Checkpoint
from impasto.models.model import Model
from impasto.models.transforms.compile import compiles_whole
from impasto.request import Request


def forecast_for(request: Request) -> Forecast | None:
    if request.cache_plan is not None:
        return None if request.cache_plan.cache_config else PlannedForecast(request.cache_plan)
    return Forecast(request.speedup) if request.speedup is not None and request.speedup > 1 else None


def block_config_for(request: Request, checkpoint: Checkpoint) -> BlockConfig | None:
    if request.cache_plan is not None:
        request = request.but(cache_config=request.cache_plan.cache_config)
    return block_config(request, checkpoint.family.block_cache, checkpoint.family.second_block_cache)


def block_cache_for(request: Request, model: Model) -> BlockCache | None:
    checkpoint = model.checkpoint
    if (config := block_config_for(request, checkpoint)) is None:
        return None
    if any(map(compiles_whole, model.denoisers)):
        raise RequestError("this denoiser is compiled whole, so no block can be skipped; use speedup", "cache_backend")
    second = getattr(model.pipeline, "transformer_2", None)
    boundary = checkpoint.index.get("boundary_ratio") if request.boundary_ratio is None else request.boundary_ratio
    return BlockCache(config, checkpoint.family.one_stack, second, boundary)

"""Proposes the load options for 8-bit products: those that turn them on, and the layers that are best left out."""

import copy
from collections import Counter
from collections.abc import Mapping
from contextlib import closing, suppress

import torch

from impasto.distributed.dims import choose_dims
from impasto.engine.job import Progress
from impasto.engine.job_state import JobState, Work
from impasto.engine.pipeline.run import Run
from impasto.errors import RequestError
from impasto.external.checkpoint import ExternalCheckpoint
from impasto.models.checkpoint import Checkpoint
from impasto.models.components import parts_for, skeleton
from impasto.models.loading import check_options
from impasto.models.model import Model
from impasto.models.sampling.resolve import ResolvedRequest
from impasto.models.transforms.ignored_layers import layers_to_quantize
from impasto.models.transforms.int8_kernels import MIN_WEIGHTS
from impasto.models.transforms.quantization import INT8_MATMUL
from impasto.tune.sensitivity import Sensitivity, measure_sensitivity
from impasto.utils.blocks import all_blocks
from impasto.utils.module_paths import patterns_for

_MAX_MEASURED_CALLS = 4
_STEPS_PER_MEASURED_CALL = 3  # measuring a call costs about five plain ones, so this keeps within two runs
_SHARES_OF_WORK = (0.1, 0.25)  # the most that each set of layers may hold
_MIN_SHARE_OF_ERROR = 0.3  # of what the set before it leaves, which a set must remove; this is 1.5 dB


def int8_options(checkpoint: Checkpoint) -> dict[str, object]:
    """Return the load options that turn on 8-bit products. Raise a RequestError that says why, if none do."""
    if isinstance(checkpoint, ExternalCheckpoint):
        raise RequestError("a model outside diffusers cannot be quantized")
    for field in ("quantization", "int8_convolutions"):
        if getattr(checkpoint.options, field):
            raise RequestError(f"the model is loaded with {field} already")
    for name in parts_for(checkpoint, "denoiser"):
        if _is_stored_quantized(checkpoint, name):
            raise RequestError(f"the weights of the {name} are quantized already")
    parts = (part for part in ("all", "denoiser", "vae") if not _refusal(checkpoint, int8_convolutions=part))
    part, refusal = next(parts, None), _refusal(checkpoint, quantization=INT8_MATMUL)
    if refusal and not part:
        raise RequestError(refusal)
    # Beside a UNet's convolutions, small linear layers would only take back some of the gain.
    has_linear = not refusal and (part in (None, "vae") or _has_large_linear_layers(checkpoint))
    options = {"quantization": INT8_MATMUL if has_linear else None, "int8_convolutions": part}
    return {name: value for name, value in options.items() if value}


def sensitive_layers(resolved: ResolvedRequest, model: Model, job: JobState[list[list[str]]]) -> Work[list[list[str]]]:
    """Return up to two values for `quantization_ignored_layers`. The second includes the first's layers."""
    options = model.options.model_copy(update=int8_options(model.checkpoint))
    if options.ranks > 1:
        raise RequestError("sensitive layers are found only on a single rank")
    layers = {denoiser: layers_to_quantize(options, denoiser) for denoiser in model.denoisers}
    if not any(layers.values()):
        return []
    (request,) = resolved.request.outputs()
    run, measured = Run(model, resolved, request), list[Sensitivity]()
    work = run.work(lambda step, steps: job.report(Progress(step=step, steps=steps)))
    with closing(work), suppress(StopIteration):
        call = next(work)
        while True:
            steps = run.steps.expected_steps or request.num_inference_steps  # the first is known after one step
            due = _steps_to_measure(steps or 1)
            if len(measured) < len(due) and run.steps.index >= due[len(measured)] and layers.get(call.denoiser):
                measured.append(measure_sensitivity(call, layers[call.denoiser]))
            if steps and len(measured) >= len(due):
                break
            try:
                output = yield call
            except Exception as error:
                call = work.throw(error)
            else:
                call = work.send(output)
    errors, costs = Counter[str](), Counter[str]()
    for each in measured:
        errors.update(each.errors)
        costs.update(each.costs)
    paths = [path for own in layers.values() for path in own]
    return [patterns_for(chosen, paths) for chosen in choose_layers(errors, costs)]


def choose_layers(errors: Mapping[str, float], costs: Mapping[str, float]) -> list[list[str]]:
    """Return nested sets of the layers with the most error for their cost. A set that would gain little is dropped."""
    ranked = sorted(errors, key=lambda path: errors[path] / costs[path], reverse=True)
    total_cost, error_before = sum(costs.values()), sum(errors.values())
    sets, chosen, cost, error = list[list[str]](), list[str](), 0.0, error_before
    for share in _SHARES_OF_WORK:
        for path in [path for path in ranked if path not in chosen]:
            stands_out = errors[path] * (total_cost - cost) > error * costs[path]
            if stands_out and cost + costs[path] <= share * total_cost:
                chosen.append(path)
                cost, error = cost + costs[path], error - errors[path]
        if error < (1 - _MIN_SHARE_OF_ERROR) * error_before:
            sets.append(list(chosen))
            error_before = error
    return sets


def _steps_to_measure(steps: int) -> list[int]:
    """Return steps from the first third of a run. An error there grows, while later steps only add their own."""
    count = min(max(steps // _STEPS_PER_MEASURED_CALL, 1), _MAX_MEASURED_CALLS)
    return [int((number + 0.5) / count * steps / 3) for number in range(count)]


def _has_large_linear_layers(checkpoint: Checkpoint) -> bool:
    denoisers = filter(None, (skeleton(checkpoint, name) for name in parts_for(checkpoint, "denoiser")))
    layers = (layer for denoiser in denoisers for block in all_blocks(denoiser) for layer in block.modules())
    return any(isinstance(layer, torch.nn.Linear) and layer.weight.numel() >= MIN_WEIGHTS for layer in layers)


def _is_stored_quantized(checkpoint: Checkpoint, name: str) -> bool:
    if found := checkpoint.replacements.components.get(name):
        return any(weight.format for weight in found.weights.values())
    return "quantization_config" in checkpoint.config_of(name)


def _refusal(checkpoint: Checkpoint, **options: object) -> str | None:
    """Return why the model would not load with these options added, or None if it would."""
    changed = copy.copy(checkpoint)
    changed.options = checkpoint.options.model_copy(update=options)
    try:
        check_options(changed)
        choose_dims(changed, has_loras=False)
    except RequestError as error:
        return str(error).partition("; ")[0]  # the remedy is for one who gave the option
    return None

"""The operator's limits on uploaded tensors, whose shapes can set the size and the number of a request's outputs."""

import math
import re
from collections.abc import Sequence

from impasto.errors import RequestError
from impasto.models.checkpoint import Checkpoint
from impasto.models.components import skeleton
from impasto.models.memory.tiling import spatial_ratio, temporal_ratio
from impasto.models.sampling.resolve import ResolvedRequest
from impasto.models.sampling.sizing import upscale_factor
from impasto.server.options import Limits
from impasto.server.worker.diffusion.extras import leaves
from impasto.server.worker.diffusion.limits import max_tokens


class TensorLimits:
    """Works out what a tensor would ask of one model, and refuses it if that is over a limit."""

    def __init__(self, checkpoint: Checkpoint, limits: Limits) -> None:
        self._checkpoint, self._limits = checkpoint, limits
        # Built now, as building a module is not safe while other threads load or run the model.
        vae = skeleton(checkpoint, "vae") if "vae" in checkpoint.components else None
        self._channels: int = (vae and (vae.config.get("latent_channels") or vae.config.get("z_dim"))) or 0
        self._side, self._frame_step = (spatial_ratio(vae), temporal_ratio(vae)) if self._channels else (None, 1)

    def check(self, name: str, call: ResolvedRequest) -> None:
        value, limits = call.arguments.get(name), self._limits
        shapes = [tuple(leaf.shape) for leaf in leaves(value) if hasattr(leaf, "shape")]
        is_text = re.search("embed|hidden_states|attention_mask$|_ids$", name)
        is_latent = name.endswith("latents") or name == "image"
        if name == "image" and not (shapes and all(len(shape) == 4 and shape[1] == self._channels for shape in shapes)):
            wanted = "a tensor only if it is this model's latents, as batch x channels x height x width"
            raise RequestError(f"image takes {wanted}; send it as an image", "diffusers_kwargs")
        if is_text or is_latent:
            # In a list, each item of two axes is one prompt's tokens.
            rows = sum(shape[0] if len(shape) > (2 if isinstance(value, list) else 1) else 1 for shape in shapes)
            count = rows * (call.request.num_outputs_per_prompt or 1)
            _check(name, count if "ip_adapter" not in name else count // 2, limits.max_outputs, "outputs")
        for shape in shapes:
            if is_latent:
                self._check_latents(name, shape, call)
            elif is_text:
                axes = shape[-1:] if name.endswith(("mask", "ids")) else shape[-2:-1]
                _check(name, math.prod(axes), max_tokens(call.signature), "tokens")
            else:
                _check(name, math.prod(shape[-2:]), limits.max_pixels, "pixels")

    def _check_latents(self, name: str, shape: Sequence[int], call: ResolvedRequest) -> None:
        if not self._side or call.signature.kind == "sound" or re.search("audio|sound", name):
            cause = "cannot be sent over HTTP for this model, whose configs do not say what size of output it makes"
            raise RequestError(f"{name} {cause}; drop it", "diffusers_kwargs")
        limits, positions = self._limits, math.prod(shape) / self._channels
        if len(shape) > 3:
            area = math.prod(shape[-2:])
            frames = math.ceil(positions / max(area * shape[0], 1))
        else:  # packed as tokens, which the pipeline unpacks at the request's size
            frames = 1 if call.signature.kind == "picture" else (limits.max_frames - 1) // self._frame_step + 1
            area = math.ceil(positions / frames)
        if call.signature.kind == "picture":  # more channels than the VAE's are a patch of several positions
            area, frames = area * frames, 1
        is_input = name == "image" or not call.signature.parameter("prompt")  # and not the output's noise
        factor = upscale_factor(call.signature, self._checkpoint) if is_input else 1
        _check(name, area * (self._side * factor) ** 2, limits.max_pixels, "pixels")
        _check(name, (frames - 1) * self._frame_step + 1, limits.max_frames, "frames")


def _check(name: str, amount: int, limit: int, unit: str) -> None:
    if amount > limit:
        message = f"{name} comes to {amount:,} {unit}, over the limit of {limit:,}; send a smaller tensor"
        raise RequestError(message, "diffusers_kwargs")

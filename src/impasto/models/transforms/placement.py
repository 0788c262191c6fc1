"""The transform that places a model's components: on the device, sharded across ranks, or offloaded to the host."""

from impasto.errors import ModelError
from impasto.models.checkpoint import Checkpoint
from impasto.models.components import parts_for, require_role, skeleton
from impasto.models.devices import out_of_memory
from impasto.models.memory.offload import FLAGS, LAYERWISE_FLAGS, Offload, not_offloadable, streamed_blocks, streams
from impasto.models.model import Model, ModelTransform
from impasto.models.partial_load import keep_part


class DevicePlacement(ModelTransform):
    """Moves each component to the device, or keeps it in host memory if its offload flag is set."""

    def check(self, checkpoint: Checkpoint) -> None:
        options = checkpoint.options
        for role, field in [*FLAGS.items(), *LAYERWISE_FLAGS.items()]:
            # Most models have no image encoder, and commands that were written for SGLang offload it all the same.
            if role == "image encoder" and not parts_for(checkpoint, role):
                continue
            for name in require_role(checkpoint, role, field) if getattr(options, field) else ():
                stored = checkpoint.config_of(name).get("quantization_config") or {}
                if stored.get("quant_method") == "bitsandbytes":
                    raise not_offloadable(name, field)
        for role in LAYERWISE_FLAGS:
            for name in parts_for(checkpoint, role) if streams(options, role) else ():
                if (module := skeleton(checkpoint, name)) is not None:
                    streamed_blocks(name, module, role)

    def apply(self, model: Model) -> None:
        if model.shard:  # first, so that the device never holds more than this rank's shard
            for denoiser in model.held_in_role("denoiser").values():
                model.shard(denoiser)
        placed = {name: module for name, module in model.held.items() if name not in model.unplaced}
        try:
            model.offload = Offload(placed, model.options, model.device)
        except Exception as error:
            if not out_of_memory(error):
                raise
            name = model.checkpoint.name
            remedy = "offload or quantize it" if model.checkpoint.objects else f"`impasto info {name}` gives flags"
            raise ModelError(f"{name} does not fit on {model.device}; {remedy}") from error
        if model.part:
            keep_part(model.modules, model.part, model.device)
            model.offload.declare_device(module for name, module in model.modules.items() if name not in model.held)

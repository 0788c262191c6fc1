"""comfy-kitchen, configured as ComfyUI does. It is slow to import, so import this module only where it is needed."""

import comfy_kitchen
import torch

__all__ = ["comfy_kitchen", "has_gpu_kernels"]

# Use the kernels that ComfyUI uses, which are the well-tested ones: no Triton, and CUDA kernels only with CUDA 13.
comfy_kitchen.registry.disable("triton")
if int((torch.version.cuda or "0").partition(".")[0]) < 13:
    comfy_kitchen.registry.disable("cuda")


def has_gpu_kernels() -> bool:
    """Whether comfy-kitchen's compiled kernels are in use. Without them, its operators run their eager forms."""
    return any(map(comfy_kitchen.registry.is_available, ("cuda", "hip")))

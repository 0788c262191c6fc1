"""The transform that validates weight files, and detaches a loaded model from memory-mapped files."""

import warnings

import psutil
import torch

from impasto.errors import ImpastoWarning, ModelError, RequestError
from impasto.models.checkpoint import Checkpoint
from impasto.models.components import class_of, role_of
from impasto.models.formats.replacements import FIELDS as FILE_FIELDS
from impasto.models.formats.replacements import local_matches
from impasto.models.formats.stored import GGUF, INT8
from impasto.models.model import Model, ModelTransform
from impasto.models.transforms.quantization import FIELDS, INT8_MATMUL

_ALIGNMENT = 64
_MAX_SHARE_OF_FREE_MEMORY = 0.8


class WeightFiles(ModelTransform):
    """Checks the weight files from their headers, and copies weights that are still mapped from a local folder.

    A trainer that overwrites a mapped file would otherwise change the running model. The hub's cache is never
    overwritten, so its files stay mapped.
    """

    def check(self, checkpoint: Checkpoint) -> None:
        for source in checkpoint.weight_sources:
            field = FIELDS.get(FILE_FIELDS.get(source.option, "denoiser"))
            if source.source.endswith(".gguf") and field and getattr(checkpoint.options, field):
                raise RequestError("a GGUF file is quantized already; drop it", field)
        if local_matches(checkpoint) is not None:
            check_formats(checkpoint)

    def apply(self, model: Model) -> None:
        if model.checkpoint.on_hub or model.checkpoint.is_demo or model.checkpoint.objects:
            return
        tensors = {id(t): t for module in model.held.values() for t in (*module.parameters(), *module.buffers())}
        mapped = [tensor for tensor in tensors.values() if _is_mapped(tensor)]
        if sum(tensor.nbytes for tensor in mapped) > _MAX_SHARE_OF_FREE_MEMORY * psutil.virtual_memory().available:
            cause = f"host memory has no room for a copy of the weights of {model.checkpoint.base}"
            warnings.warn(f"{cause}, so its files must not be written while the model runs", ImpastoWarning, 1)
            return
        for tensor in mapped:
            tensor.data = _copy(tensor.data)


def check_formats(checkpoint: Checkpoint) -> None:
    """Refuse a quantized file that the device or the other options cannot take."""
    for name, found in checkpoint.replacements.components.items():
        formats = {weight.format for weight in found.weights.values() if weight.format}
        source, field = checkpoint.replacements.sources[name], FIELDS.get(role_of(name, class_of(checkpoint, name)))
        if formats and field and getattr(checkpoint.options, field) not in (None, INT8_MATMUL):
            raise RequestError(f"{source.source} is quantized already; drop it, or use {INT8_MATMUL}", field)
        if (others := formats - {INT8, GGUF}) and checkpoint.device and checkpoint.device.type == "mps":
            raise ModelError(f"{source.source} is in {min(others)}, which MPS cannot read; use an int8 or GGUF file")


def _is_mapped(tensor: torch.Tensor) -> bool:
    """Detect mapped storage by its not being resizable. Pinned storage is not either, but is a copy already."""
    plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.is_cpu and tensor.is_contiguous()
    return plain and tensor.numel() > 0 and not tensor.untyped_storage().resizable() and not tensor.is_pinned()


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    """Copy at the same alignment. Some CPUs' matmuls round differently by alignment, and outputs must match stock."""
    memory = torch.empty(tensor.numel() + _ALIGNMENT, dtype=tensor.dtype)
    start = (tensor.data_ptr() - memory.data_ptr()) % _ALIGNMENT // tensor.itemsize
    return memory[start : start + tensor.numel()].view(tensor.shape).copy_(tensor)

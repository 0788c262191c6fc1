"""The transform for `quantization` and `text_encoder_quantization`, and the methods that they name."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeGuard

import diffusers
import torch

from impasto.errors import RequestError
from impasto.models.checkpoint import Checkpoint
from impasto.models.components import Role, class_of, require_role, role_of, skeleton
from impasto.models.model import Model, ModelTransform
from impasto.models.transforms.precision import dit_precision
from impasto.options import ModelOptions
from impasto.utils.blocks import all_blocks
from impasto.utils.extras import install_hint
from impasto.utils.module_paths import matches_any

FIELDS: dict[Role | None, str] = {"denoiser": "quantization", "text encoder": "text_encoder_quantization"}
INT8_MATMUL = "int8-matmul"
PEFT_FACTORS = ("lora_A", "lora_B")  # the layers of a LoRA that a pipeline in memory has, which are never quantized

_MIN_FP8_CAPABILITY = (8, 9)
_MIN_FP8_SCALE = 1e-12  # a row of zeros would otherwise be divided by zero


@dataclass(frozen=True)
class Method:
    """A quantization method. It works layer by layer (`quantize`), through diffusers' loader (`config`), or both."""

    # Sets a linear layer's weight, quantized. Takes the layer, the values, its dtype and the device to work on.
    quantize: Callable[[torch.nn.Linear, torch.Tensor, torch.dtype, torch.device], None] | None = None
    config: Callable[[torch.dtype, list[str]], object] | None = None  # takes the paths of the layers to leave out
    package: str | None = None  # the package from the `quant` extra that it needs
    check: Callable[[Checkpoint, str], None] | None = None
    # The input and output projections are small, and the most sensitive to quantization error.
    blocks_only: bool = True
    multiple: int = 1  # the kernels need a layer's in_features and out_features to be multiples of this
    width: float = 1  # bytes per weight
    ignored: Sequence[str] = ()  # the patterns of `quantization_ignored_layers`

    def layers(self, model: torch.nn.Module) -> dict[str, torch.nn.Linear]:
        """Return the linear layers that this method applies to, by path."""
        inside = {layer for block in (all_blocks(model) if self.blocks_only else [model]) for layer in block.modules()}
        in_fp32 = {*(model._keep_in_fp32_modules or ())} if isinstance(model, diffusers.ModelMixin) else set()
        return {
            path: layer
            for path, layer in model.named_modules()
            if layer in inside and in_fp32.isdisjoint(path.split(".")) and self._supports(layer)
            if not matches_any(path, [*self.ignored, *PEFT_FACTORS])
        }

    def ignored_paths(self, model: torch.nn.Module) -> list[str]:
        """Return the paths of the linear layers that this method would apply to if none were ignored."""
        return [path for path in replace(self, ignored=()).layers(model) if matches_any(path, self.ignored)]

    def _supports(self, layer: torch.nn.Module) -> TypeGuard[torch.nn.Linear]:
        # A subclass of Linear has its own forward, which only a tensor subclass such as torchao's can work with.
        if not isinstance(layer, torch.nn.Linear) or not (self.package or type(layer) is torch.nn.Linear):
            return False
        return not (layer.in_features % self.multiple or layer.out_features % self.multiple)


class Quantization(ModelTransform):
    """Validates the quantization options, and quantizes the layers that `loading.py` has not done while reading."""

    def check(self, checkpoint: Checkpoint) -> None:
        for role, field in FIELDS.items():
            if role is None or (method := method_for(checkpoint.options, role)) is None:
                continue
            names = require_role(checkpoint, role, field)
            if method.package and (remedy := install_hint("quant", method.package)):
                raise RequestError(f"needs {method.package}; {remedy}", field)
            if method.check:
                method.check(checkpoint, field)
            for name in names:
                _check_component(checkpoint, name, method, field)

    def apply(self, model: Model) -> None:
        for name, module in model.held.items():
            role = role_of(name, type(module))
            if (method := method_for(model.options, role)) and method.quantize:
                for layer in method.layers(module).values():
                    if type(layer.weight) is torch.nn.Parameter and layer.weight.numel():  # a file may leave some out
                        method.quantize(layer, layer.weight.data, layer.weight.dtype, model.device)


def method_for(options: ModelOptions, role: Role | None) -> Method | None:
    name = getattr(options, FIELDS[role]) if role in FIELDS else None
    if name and role == "denoiser":
        return replace(_FOR_DENOISERS[name], ignored=options.quantization_ignored_layers or ())
    return _FOR_TEXT_ENCODERS[name] if name else None


def _check_component(checkpoint: Checkpoint, name: str, method: Method, field: str) -> None:
    found = class_of(checkpoint, name)
    if method.config and (found is None or not issubclass(found, diffusers.ModelMixin)):
        raise RequestError(f"the {name} is not one of diffusers' own models; drop it", field)
    if method.config and checkpoint.is_modular and not checkpoint.config_of(name):
        raise RequestError(f"the {name} lies in another repository than {checkpoint.name}; drop it", field)
    if "quantization_config" in checkpoint.config_of(name):
        raise RequestError(f"the {name} of {checkpoint.name} is quantized already; drop it", field)
    if (module := skeleton(checkpoint, name)) is not None and not replace(method, ignored=()).layers(module):
        cause = f"the {name} has no blocks with linear layers that {getattr(checkpoint.options, field)} applies to"
        raise RequestError(f"{cause}; drop it", field)


def _with_comfy_kitchen(
    method: str, layer: torch.nn.Linear, weight: torch.Tensor, dtype: torch.dtype, device: torch.device
) -> None:
    from impasto.models.formats.quantized import Quantized, set_quantized

    set_quantized([layer], Quantized.of(weight.to(device if device.type == "cuda" else "cpu"), method), dtype)


def _with_torchao(
    scheme: Callable[[], object], layer: torch.nn.Linear, weight: torch.Tensor, dtype: torch.dtype, device: torch.device
) -> None:
    from torchao.quantization import quantize_

    layer.weight = torch.nn.Parameter(weight.to(device, dtype), requires_grad=False)
    quantize_(layer, scheme())
    layer.weight = torch.nn.Parameter(layer.weight.to("cpu"), requires_grad=False)


def _weight_only(scheme_name: str) -> Method:
    def scheme() -> object:
        import torchao.quantization

        # Otherwise torchao changes the float32 matmul precision of the whole process.
        return getattr(torchao.quantization, scheme_name)(set_inductor_config=False)

    def quantize(layer: torch.nn.Linear, weight: torch.Tensor, dtype: torch.dtype, device: torch.device) -> None:
        _with_torchao(scheme, layer, weight, dtype, torch.device("cpu"))

    def config(dtype: torch.dtype, ignored: list[str]) -> object:
        # diffusers matches a parameter's name exactly, but a module's path also with any longer path that ends in it.
        return diffusers.TorchAoConfig(scheme(), modules_to_not_convert=[f"{path}.weight" for path in ignored] or None)

    return Method(quantize, config, "torchao", blocks_only=False)


def _fp8_matmul_scheme() -> object:
    from torchao.quantization import Float8DynamicActivationFloat8WeightConfig, PerRow

    return Float8DynamicActivationFloat8WeightConfig(
        granularity=PerRow(), activation_value_lb=_MIN_FP8_SCALE, set_inductor_config=False
    )


def _check_fp8_matmul(checkpoint: Checkpoint, field: str) -> None:
    device = checkpoint.device
    if device and (device.type != "cuda" or torch.cuda.get_device_capability(device) < _MIN_FP8_CAPABILITY):
        cause = f"fp8-matmul needs an NVIDIA GPU from Ada or Hopper on, and {device} is none"
        raise RequestError(f"{cause}; use fp8", field)
    if (precision := dit_precision(checkpoint, checkpoint.options, device, weight_bytes=0)) != "bf16":
        raise RequestError(f"fp8-matmul needs dit_precision bf16, not {precision}; set that, or use fp8", field)


def _check_not_mps(checkpoint: Checkpoint, field: str) -> None:
    if checkpoint.device and checkpoint.device.type == "mps":
        raise RequestError(f"{getattr(checkpoint.options, field)} runs on a CPU or on CUDA; use int8", field)


def _check_bitsandbytes(checkpoint: Checkpoint, field: str) -> None:
    options, name = checkpoint.options, checkpoint.options.quantization
    if options.dit_cpu_offload or options.dit_layerwise_offload:
        raise RequestError(f"{name} weights cannot be offloaded; use int8 or fp8", field)
    if options.transformer_weights_path or checkpoint.is_file:
        raise RequestError(f"{name} does not apply to a single file; use int8 or fp8", field)
    if (device := checkpoint.device) and device.type != "cuda":
        raise RequestError(f"{name} needs a CUDA GPU, and the device is {device}; use int8", field)


def _llm_int8(dtype: torch.dtype, ignored: list[str]) -> object:
    return diffusers.BitsAndBytesConfig(load_in_8bit=True, llm_int8_skip_modules=ignored or None)


def _nf4(dtype: torch.dtype, ignored: list[str]) -> object:
    return diffusers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_compute_dtype=dtype,
        llm_int8_skip_modules=ignored or None,
    )


_bitsandbytes = functools.partial(Method, package="bitsandbytes", check=_check_bitsandbytes, blocks_only=False)
_FOR_TEXT_ENCODERS = {
    "int8": Method(functools.partial(_with_comfy_kitchen, "int8")),
    "fp8": Method(functools.partial(_with_comfy_kitchen, "fp8"), check=_check_not_mps),
    INT8_MATMUL: Method(functools.partial(_with_comfy_kitchen, INT8_MATMUL), check=_check_not_mps, multiple=4),
}
_FOR_DENOISERS = {
    "int8": _weight_only("Int8WeightOnlyConfig"),
    "fp8": _weight_only("Float8WeightOnlyConfig"),
    INT8_MATMUL: _FOR_TEXT_ENCODERS[INT8_MATMUL],
    "fp8-matmul": Method(
        functools.partial(_with_torchao, _fp8_matmul_scheme), package="torchao", check=_check_fp8_matmul, multiple=16
    ),
    "bnb-8bit": _bitsandbytes(config=_llm_int8),
    "bnb-4bit": _bitsandbytes(config=_nf4, width=0.5625),  # 4 bits, and a scale for each 64
}

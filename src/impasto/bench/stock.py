"""Stock diffusers as a contender: the pipeline is called directly, with the arguments that the engine would give it."""

from collections.abc import Mapping
from typing import Any

import diffusers
import torch

from impasto.engine.metrics import RunMetrics
from impasto.errors import ModelError, RequestError, one_line
from impasto.external.checkpoint import ExternalCheckpoint
from impasto.models.checkpoint import Checkpoint
from impasto.models.devices import DTYPES
from impasto.models.loading import load_pipeline
from impasto.models.lora.registry import lora_choices
from impasto.models.memory.offload import offloads, streams
from impasto.models.model import Model
from impasto.models.outputs import Media, read_latents, read_output
from impasto.models.sampling.resolve import ResolvedRequest
from impasto.models.sampling.run_arguments import run_arguments
from impasto.models.transforms.attachments import AddTextualInversions, AttachControlNets, AttachIPAdapters
from impasto.models.transforms.placement import DevicePlacement
from impasto.models.transforms.precision import ChoosePrecision
from impasto.models.transforms.vae import VaeOptions
from impasto.models.two_stage import LoadUpsampler, in_two_stages
from impasto.request import Request
from impasto.utils.blocks import repeated_blocks

# Offload is among these because diffusers' own moves all components or none, which would handicap it.
_ATTACHMENTS = (AttachControlNets(), AttachIPAdapters(), AddTextualInversions())
_TRANSFORMS = (ChoosePrecision(), *_ATTACHMENTS, DevicePlacement(), VaeOptions(), LoadUpsampler())


def check_stock(checkpoint: Checkpoint, request: Request) -> None:
    """Refuse what stock diffusers cannot run."""
    if isinstance(checkpoint, ExternalCheckpoint):
        raise ModelError(f"{checkpoint.name} is not a diffusers pipeline")
    if any(request.lora_target or ()):
        raise RequestError("stock diffusers cannot apply it", "lora_target")


class StockModel(Model):
    """A pipeline in the engine's precision and placement, with diffusers' own LoRA layers and no other change."""

    def __init__(self, checkpoint: Checkpoint, resolved: ResolvedRequest) -> None:
        """The model serves requests that differ from `resolved` only in their prompt and seed."""
        self._request = resolved.request
        super().__init__(checkpoint, (), None, {})
        self._caller = self.pipeline_as(resolved.signature.pipeline_class)
        if isinstance(self._caller, diffusers.DiffusionPipeline):
            self._caller.set_progress_bar_config(disable=True)
        if resolved.pipeline_config:
            self._caller.register_to_config(**resolved.pipeline_config)
        if self._request.guidance_scale is not None and not resolved.signature.parameter("guidance_scale"):
            self._caller.guider = self._caller.guider.new(guidance_scale=self._request.guidance_scale)
        self.ip_scales.swap(self.ip_scales.for_request(self._request.ip_adapter_scale))
        self._scheduler = getattr(self._caller, "scheduler", None)
        self._metrics = RunMetrics(self.device)
        for denoiser in self.denoisers:
            denoiser.register_forward_pre_hook(lambda *_: self._metrics.begin_denoising(), prepend=True)
            denoiser.register_forward_hook(lambda *_: self._metrics.end_step(0))

    def _make_interruptible(self) -> None:
        """Stock's blocks are left as they are."""

    def _load(self, components: Mapping[str, object]) -> None:
        checkpoint = self.checkpoint
        with checkpoint.loading():
            if self.device.type == "cuda":
                torch.cuda.set_device(self.device)
            for transform in _TRANSFORMS:
                transform.prepare(self)
            dtypes = dict.fromkeys(checkpoint.vae_names, DTYPES[self.vae_precision])
            dtypes["default"] = DTYPES[self.precision]
            self.pipeline = load_pipeline(checkpoint, dtypes, self.device, self.attached_to(checkpoint.pipeline_class))
            self._load_loras()
            loaded = {name: getattr(self.pipeline, name, None) for name in checkpoint.components} | self.attached
            self.modules = self.held = {name: m for name, m in loaded.items() if isinstance(m, torch.nn.Module)}
            for transform in _TRANSFORMS:
                transform.apply(self)
        self.denoisers = list(self.held_in_role("denoiser").values())

    def _load_loras(self) -> None:
        files = {f"lora_{i}": choice.lora().file for i, choice in enumerate(lora_choices(self._request))}
        for name, file in files.items():
            try:
                self.pipeline.load_lora_weights(file.parent, weight_name=file.name, adapter_name=name)
            except Exception as error:
                raise ModelError(f"stock diffusers cannot load {file} ({one_line(error)})") from error
        if files:
            self.pipeline.set_adapters(list(files), self._request.lora_scale)

    def compile(self) -> None:
        """Compile each denoiser with the default settings: whole, or by blocks if it is offloaded."""
        is_offloaded = offloads(self.options, "denoiser") or streams(self.options, "denoiser")
        for denoiser in self.denoisers:
            for module in (is_offloaded and repeated_blocks(denoiser)) or [denoiser]:
                vars(module)["forward"] = torch.compile(module.forward)

    def generate(self, resolved: ResolvedRequest) -> tuple[Media, dict[str, float]]:
        """Return a request's outputs, and the milliseconds of its stages. Several outputs are one batch."""
        pipeline, arguments, scheduler = self._caller, _arguments(resolved, self), resolved.scheduler
        if scheduler.changes or scheduler.is_other_class or self.upsampler:  # the second stage changes its config
            pipeline.scheduler = scheduler.build(self._scheduler)
        torch.manual_seed(resolved.request.seed)
        self._metrics.begin_run()
        if self.upsampler:
            output = in_two_stages(pipeline, self.upsampler, arguments, resolved.signature.defaults, lambda: None)
        else:
            output = pipeline(**arguments)
        media = read_latents(output) if arguments.get("output_type") == "latent" else read_output(output, pipeline)
        self._metrics.end_run()
        return media, self._metrics.stages


def _arguments(resolved: ResolvedRequest, model: Model) -> dict[str, Any]:
    request, signature = resolved.request, resolved.signature
    arguments = run_arguments(resolved, model.device, DTYPES[model.precision], DTYPES[model.vae_precision])
    seeds = [output.seed or 0 for output in request.outputs()]
    generators = [torch.Generator(request.generator_device or "cpu").manual_seed(seed) for seed in seeds]
    if "generator" in signature.defaults:
        arguments["generator"] = generators if len(seeds) > 1 else generators[0]
    if len(seeds) > 1:
        if (count := signature.parameter("num_outputs_per_prompt")) is None:
            raise RequestError(f"stock {signature.name} makes one output in a call", "num_outputs_per_prompt")
        arguments[count] = len(seeds)
    return arguments

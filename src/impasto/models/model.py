"""A loaded pipeline on its device."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from impasto.errors import ModelError, RequestError
from impasto.models.adapters import Adapters
from impasto.models.attention import backend_of, check_attention, set_attention, try_attention
from impasto.models.checkpoint import Checkpoint
from impasto.models.compile import check_compile, compile_denoiser
from impasto.models.devices import DTYPES, choose_device, release_memory
from impasto.models.embeddings import Embeddings
from impasto.models.hollow import Part, holds, keep_part, unloaded
from impasto.models.lora import Lora
from impasto.models.offload import Offload, Sleep, check_offload
from impasto.models.parts import role_of
from impasto.models.precision import dit_precision, vae_precision
from impasto.models.quantization import quantize_loaded
from impasto.models.speed import Speed
from impasto.models.two_stage import load_upsampler
from impasto.models.vae import cast_at_boundary, check_vae, clear_after_failure, split_work, vae_names
from impasto.models.weights import check_weights, load_denoisers, shards_in_threads
from impasto.options import RECORDED


def check_options(checkpoint: Checkpoint) -> None:
    """Refuse the load options that this model cannot take, as far as its configuration tells."""
    if checkpoint.options.dit_precision == "bf16" and not checkpoint.family.takes_bf16:
        raise RequestError(f"the pipeline of {checkpoint.name} fails in bf16; use fp32 or fp16", "dit_precision")
    check_weights(checkpoint, choose_device(checkpoint.options.device))
    for check in (check_vae, check_offload, check_attention, check_compile):
        check(checkpoint)


class Model:
    def __init__(
        self,
        checkpoint: Checkpoint,
        loras: Sequence[Lora],
        part: Part | None,
        components: Mapping[str, Any],
        slicer: Callable[[Any], None] | None = None,
    ) -> None:
        """With a `part`, the other parts' components have shapes and no weights.

        A `slicer` is given each denoiser before it goes to the device.
        """
        self.checkpoint = checkpoint
        self._slicer = slicer
        self.device = choose_device(checkpoint.options.device)
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        self._load(loras, part, components)

    def _load(self, loras: Sequence[Lora], part: Part | None, components: Mapping[str, Any]) -> None:
        checkpoint, options = self.checkpoint, self.checkpoint.options
        vaes, denoises = vae_names(checkpoint), part in (None, "denoise")
        with checkpoint.loading(), shards_in_threads(options.performance_mode == "speed"):
            weight_bytes = sum(file.stat().st_size for file in checkpoint.denoiser_files)
            self.precision = dit_precision(checkpoint, options, self.device, weight_bytes)
            self.vae_precision = vae_precision(checkpoint, options, self.precision)
            if backend := backend_of(options):
                try_attention(backend, self.device, DTYPES[self.precision])
            self.pipeline = checkpoint.pipeline_class.from_pretrained(
                str(checkpoint.folder),
                dtype={"default": DTYPES[self.precision]} | dict.fromkeys(vaes, DTYPES[self.vae_precision]),
                variant=options.variant,
                trust_remote_code=options.trust_remote_code,
                **(components or (load_denoisers(checkpoint, DTYPES[self.precision]) if denoises else {})),
                **(unloaded(checkpoint, part, DTYPES[self.precision], self.device) if part else {}),
            )
            parts = {name: getattr(self.pipeline, name, None) for name in checkpoint.components}
            modules = self.modules = {name: m for name, m in parts.items() if isinstance(m, torch.nn.Module)}
            held = {name: m for name, m in modules.items() if not part or holds(part, name, type(m))}
            for name, module in held.items():
                if role_of(name, type(module)) == "denoiser":
                    quantize_loaded(name, module, options, self.device)
                    if self._slicer:
                        self._slicer(module)
            offload = self._place(held)
            if part:
                keep_part(modules, part, self.device)
        for name in vaes:
            split_work(modules[name], options)
            clear_after_failure(modules[name])
            if self.vae_precision != self.precision:
                cast_at_boundary(modules[name], DTYPES[self.vae_precision])
        self.denoisers: list[Any] = [m for name, m in modules.items() if role_of(name, type(m)) == "denoiser"]
        self.readers: dict[str, Any] = {  # of text: the encoders, and language models that rewrite a prompt
            name: m for name, m in modules.items() if role_of(name, type(m)) == "text encoder" or hasattr(m, "generate")
        }
        self.embeddings = Embeddings(options.embedding_cache_mb)
        self.attention_layers = [m for d in self.denoisers for m in d.modules() if "processor" in vars(m)]
        path = options.upsampler_path
        self.upsampler = load_upsampler(path, DTYPES[self.precision], self.device) if path else None
        self.adapters = Adapters(self.pipeline, modules, offload, self.device)
        self.adapters.preload(loras, options.compiling_option)
        for denoiser in self.denoisers if denoises else ():
            if backend:
                set_attention(denoiser, backend)
            if options.enable_torch_compile and options.performance_mode != "speed":
                compile_denoiser(denoiser)
        self.speed = Speed(held, options, self.device) if options.performance_mode == "speed" else None
        self._offload = offload
        self._held = [*held.values(), *filter(None, [self.upsampler])]
        self._siblings = {checkpoint.pipeline_class: self.pipeline}

        record = {field: getattr(options, field) for field in RECORDED}
        record |= {"dit_precision": self.precision, "vae_precision": self.vae_precision if vaes else None}
        self.record: dict[str, Any] = {key: value for key, value in record.items() if value and value != "manual"}

    def pipeline_as(self, pipeline_class: Any) -> Any:
        """The same weights in the pipeline for another task."""
        if pipeline_class not in self._siblings:
            # from_pipe would cast the shared weights to one dtype.
            parts = dict(self.pipeline.config) | self.pipeline.components
            parameters = inspect.signature(pipeline_class).parameters.values()
            arguments = {p.name: parts.get(p.name) for p in parameters if p.name in parts or p.default is p.empty}
            self._siblings[pipeline_class] = pipeline_class(**arguments)
        return self._siblings[pipeline_class]

    def sleep(self) -> Sleep:
        self._offload.release()
        if self.speed:
            self.speed.release()
        asleep = Sleep(self._held, self.device)
        release_memory(self.device)
        return asleep

    def _place(self, modules: dict[str, Any]) -> Offload:
        try:
            return Offload(modules, self.checkpoint.options, self.device)
        except torch.OutOfMemoryError as error:
            name = self.checkpoint.name
            raise ModelError(f"{name} does not fit on {self.device}; `impasto info {name}` gives flags") from error

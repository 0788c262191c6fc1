"""The options that are not request fields: those for loading a model, saving outputs, `info` and `tune`."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BeforeValidator, Field, field_validator, model_validator

from impasto.errors import RequestError
from impasto.utils.schema import Float, Int, Schema, UserPath, one_or_many, path_as_text

_PRECISION_ALIASES = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}
_MAX_COVERAGE = 0.9999

Precision = Annotated[Literal["fp32", "fp16", "bf16"], BeforeValidator(lambda v: _PRECISION_ALIASES.get(str(v), v))]
Quantization = Literal["int8", "fp8", "int8-matmul", "fp8-matmul", "bnb-8bit", "bnb-4bit"]
Degree = Annotated[Int, Field(ge=1, le=256)]
_Source = Annotated[str, Field(min_length=1), BeforeValidator(path_as_text)]  # a path or a hub id
_Files = Annotated[list[Annotated[str, BeforeValidator(path_as_text)]], Field(min_length=1), one_or_many]
_Names = Annotated[list[Annotated[str, Field(min_length=1)]], Field(min_length=1), one_or_many]
_Sources = Annotated[list[_Source], Field(min_length=1, max_length=256), one_or_many]
_Paths = Annotated[list[UserPath], Field(min_length=1), one_or_many]

# The load options that name files to attach to the model.
ATTACHMENTS = ("controlnet_path", "ip_adapter_path", "ip_adapter_image_encoder_path", "textual_inversion_path")

# The load options that affect the output, and so go into a PNG's or MP4's record. Such a file can set these through
# --config, so none may run code or choose where to write.
RECORDED = (
    "model_path",
    "base_model",
    "revision",
    "variant",
    "pipeline_class_name",
    "dit_precision",
    "vae_precision",
    "upsampler_path",
    *ATTACHMENTS,
    "textual_inversion_token",
    "quantization",
    "text_encoder_quantization",
    "int8_convolutions",
    "quantization_ignored_layers",
    "transformer_weights_path",
    "text_encoder_path",
    "vae_path",
    "tiny_decoder",
    "attention_backend",
    "attention_backend_config",
    "vae_tiling",
    "enable_torch_compile",
    "performance_mode",
)

# The load options that a plan can ask for.
PLANNED = ("quantization", "int8_convolutions", "quantization_ignored_layers", "tiny_decoder", "attention_backend")

PARALLEL_FIELDS = (
    "tp_size",
    "ring_degree",
    "ulysses_degree",
    "sp_degree",
    "sp_size",
    "enable_cfg_parallel",
    "num_gpus",
    "gpu_ids",
)

# Ordered by how much they slow a run, the least first.
OFFLOAD_FIELDS = (
    "text_encoder_cpu_offload",
    "image_encoder_cpu_offload",
    "vae_cpu_offload",
    "text_encoder_layerwise_offload",
    "dit_cpu_offload",
    "dit_layerwise_offload",
)

FOR_REPLICAS = ("dp_size", "min_replicas", "max_replicas", "ray_address")
ONLY_SERVED = "is for the replicas of `impasto serve`; drop it"


def _option(description: str, **limits: Any) -> Any:
    """Declare an option that defaults to None. `description` is its flag's help, and `limits` are pydantic's."""
    return Field(None, description=description, **limits)


class ModelOptions(Schema):
    """The load options: which model to load, and how to place and run it."""

    model_path: _Source = Field(description="a hub id, a folder, an all-in-one file, or demo")
    base_model: _Source | None = _option("a hub id or folder with an all-in-one file's configs and other parts")
    revision: str | None = _option("the hub branch, tag or commit to download", min_length=1)
    variant: str | None = _option("load weight files of this variant, such as fp16", pattern=r"^\w+$")
    pipeline_class_name: str | None = _option(
        "the diffusers class to run; by default it is chosen from each request's inputs", min_length=1
    )
    trust_remote_code: bool = Field(False, description="run the Python code that the model brings with it")
    code_path: UserPath | None = _option("a checkout of the authors' code, for a model outside diffusers")
    accelerator_path: _Paths | None = _option("Python files that define accelerators, which requests can then ask for")
    served_model_name: str | None = _option("the model's id in the API and the performance dump")
    backend: Literal["auto", "diffusers"] = Field(
        "auto", description="auto also finds the adapter of a model outside diffusers"
    )
    device: str = Field("auto", description="auto (CUDA, then MPS, then CPU), cpu, mps, cuda or cuda:N")
    dit_precision: Precision | None = _option("of the denoiser and encoders; by default, per device")
    vae_precision: Precision | None = _option("of the VAE; by default the denoiser's")
    upsampler_path: _Source | None = _option("a latent upsampler, for LTX-2 in two stages")
    controlnet_path: _Sources | None = _option("ControlNets or T2I-Adapters: folders, hub ids or files")
    ip_adapter_path: _Sources | None = _option("IP-Adapters: files, or folders or hub ids that hold one each")
    ip_adapter_image_encoder_path: _Source | None = _option("their CLIP or SigLIP model, if it is not beside them")
    textual_inversion_path: _Sources | None = _option("embeddings that add tokens for prompts")
    textual_inversion_token: _Names | None = _option("the token for each, in place of its own")
    quantization: Quantization | None = _option("quantize the denoiser; *-matmul also computes in low precision")
    text_encoder_quantization: Literal["int8", "fp8", "int8-matmul"] | None = _option("quantize the text encoders")
    int8_convolutions: Literal["vae", "denoiser", "all"] | None = _option("on a CPU, convolve in int8 where faster")
    quantization_ignored_layers: _Names | None = _option("the denoiser's modules to leave unquantized, such as to_out")
    transformer_weights_path: _Files | None = _option("a .safetensors or .gguf file to replace each denoiser")
    text_encoder_path: _Files | None = _option("such a file for each text encoder to replace, in any order")
    vae_path: _Files | None = _option("such a file for the VAE")
    tiny_decoder: _Source | None = _option("a TAESD or TAEHV decoder, for previews and --use-tiny-decoder")
    attention_backend: str | None = _option(
        "sol_attn (sparse), int8_attention, or one of diffusers', such as flash or sage", min_length=1
    )
    attention_backend_config: dict[str, Any] | None = _option("sol_attn's settings, such as tau and dense_steps")
    auto_offload: bool = Field(True, description="choose the offload flags that are not given, so that the model fits")
    dit_cpu_offload: bool | None = _option("keep the denoiser on the device only while it runs")
    dit_layerwise_offload: bool | None = _option("keep only two of the denoiser's blocks on the device")
    text_encoder_cpu_offload: bool | None = _option("keep text encoders on the device only while they run")
    text_encoder_layerwise_offload: bool | None = _option("keep only two of a text encoder's layers on the device")
    image_encoder_cpu_offload: bool | None = _option("keep the image encoder on the device only while it runs")
    vae_cpu_offload: bool | None = _option("keep the VAE on the device only while it runs")
    vae_tiling: bool = Field(False, description="encode and decode large outputs in tiles")
    vae_slicing: bool = Field(False, description="encode and decode a batch one item at a time")
    enable_torch_compile: bool = Field(False, description="compile the denoiser, during a warm-up")
    performance_mode: Literal["manual", "speed"] = Field(
        "manual", description="speed turns on whatever is lossless and measures as faster, during a warm-up"
    )
    batching_max_size: Int = Field(32, ge=1, le=1024, description="the most denoiser calls in a batch; 1 is off")
    embedding_cache_mb: Int = Field(1024, ge=0, description="host memory for recent prompts' embeddings; 0 is off")
    num_gpus: Degree | None = _option("ranks to run on, split to suit the model; processes on a CPU")
    gpu_ids: list[Annotated[Int, Field(ge=0)]] | None = _option("the GPU of each rank", min_length=1)
    enable_cfg_parallel: bool | None = _option("run the two CFG branches on two groups of ranks")
    sp_degree: Degree | None = _option("sequence parallel ranks: the Ulysses degree times the ring degree")
    sp_size: Degree | None = _option("the same as --sp-degree")
    ulysses_degree: Degree | None = _option("Ulysses attention: ranks that each compute some of the heads")
    ring_degree: Degree | None = _option("ring attention: ranks that pass keys and values around a ring")
    tp_size: Degree | None = _option("tensor parallel ranks, each with a shard of the denoiser's weights")
    warmup_request: dict[str, Any] | None = _option("a request to run first; {} is a short one")

    @classmethod
    def parse(cls, values: Mapping[str, object]) -> Self:
        for name in FOR_REPLICAS:
            if values.get(name) is not None:
                raise RequestError(ONLY_SERVED, name)
        return super().parse({name: value for name, value in values.items() if name not in FOR_REPLICAS})

    @property
    def compiling_option(self) -> str | None:
        """The name of the option that turns on compilation of the denoiser, if any."""
        if self.enable_torch_compile:
            return "enable_torch_compile"
        return "performance_mode" if self.performance_mode == "speed" else None

    @property
    def sequence_degree(self) -> int | None:
        """The degree of sequence parallelism, or None if no option sets it."""
        ulysses, ring = self.ulysses_degree, self.ring_degree
        return self.sp_degree or self.sp_size or ((ulysses or 1) * (ring or 1) if ulysses or ring else None)

    @property
    def ranks(self) -> int:
        """The number of ranks: from num_gpus or gpu_ids, or else the product of the degrees."""
        return self.num_gpus or (len(self.gpu_ids) if self.gpu_ids else self._ranks_in_degrees)

    @property
    def parallel_fields(self) -> list[str]:
        """The names of the options that ask for several ranks, the most specific first."""
        values = {name: getattr(self, name) for name in PARALLEL_FIELDS} | {"gpu_ids": len(self.gpu_ids or ())}
        return [name for name, value in values.items() if value is True or (value or 0) > 1]

    @property
    def _ranks_in_degrees(self) -> int:
        return (2 if self.enable_cfg_parallel else 1) * (self.sequence_degree or 1) * (self.tp_size or 1)

    @model_validator(mode="after")
    def _check_degrees(self) -> Self:
        sequence, ulysses, ring = self.sequence_degree or 1, self.ulysses_degree, self.ring_degree
        if self.sp_size not in (None, sequence):
            raise RequestError(f"is the same as sp_degree, which is {sequence}; drop one", "sp_size")
        if sequence % (ulysses or ring or 1) or (ulysses and ring and ulysses * ring != sequence):
            raise RequestError(f"should be ulysses_degree times ring_degree, not {sequence}", "sp_degree")
        if self.gpu_ids and not len({*self.gpu_ids}) == len(self.gpu_ids) == self.ranks:
            raise RequestError(f"should name {self.ranks} different GPUs, one for each rank", "gpu_ids")
        if self.gpu_ids and self.device not in ("auto", "cuda"):
            raise RequestError(f"chooses the GPUs, and device is {self.device}; drop one", "gpu_ids")
        if self.ranks % (needed := self._ranks_in_degrees):
            field = "num_gpus" if self.num_gpus else "gpu_ids"
            raise RequestError(f"gives {self.ranks} ranks, and the degrees need a multiple of {needed}", field)
        if self.ranks > 256:
            raise RequestError(f"the degrees come to {self.ranks} ranks, over the limit of 256; lower one", "num_gpus")
        return self

    @model_validator(mode="after")
    def _check_attachments(self) -> Self:
        if self.ip_adapter_image_encoder_path and not self.ip_adapter_path:
            raise RequestError("is for an IP-Adapter; add ip_adapter_path or drop it", "ip_adapter_image_encoder_path")
        tokens, files = self.textual_inversion_token, self.textual_inversion_path or ()
        if tokens and len(tokens) != len(files):
            cause = f"has {len(tokens)} tokens, and textual_inversion_path has {len(files)} files"
            raise RequestError(f"{cause}; give one for each", "textual_inversion_token")
        for field in ("controlnet_path", "ip_adapter_path"):
            if getattr(self, field) and self.ranks > 1:
                raise RequestError(f"runs on one rank, which rules out {self.parallel_fields[0]}; drop one", field)
        return self

    @field_validator("gpu_ids", mode="before")
    @classmethod
    def _split_commas(cls, value: object) -> object:
        items = value if isinstance(value, list | tuple) else [value]
        return [part for item in items for part in (item.split(",") if isinstance(item, str) else [item])]

    @field_validator("device", mode="before")
    @classmethod
    def _check_device(cls, value: object) -> str:
        if not re.fullmatch(r"auto|cpu|mps(:0)?|cuda(:(0|[1-9]\d?))?", str(value)):
            raise ValueError(f"should be auto, cpu, mps, cuda or cuda:N, not {value!r}")
        return str(value)


class InfoOptions(Schema):
    """The options of `impasto info` that describe another machine."""

    device_memory: Float | None = _option("plan for a CUDA GPU with this many GiB", gt=0, le=4096)
    host_memory: Float | None = _option("plan for this many GiB of host memory", gt=0, le=65536)


class WorkerOptions(Schema):
    """The option that runs a model in another Python environment."""

    worker_python: str | None = _option("run the model in this Python's environment", min_length=1)


class OutputOptions(Schema):
    """The options that say where outputs are saved."""

    output_path: UserPath | None = _option("the folder for outputs (default: outputs)")
    output_file_name: str | None = _option("a name in that folder", min_length=1)
    output_file_path: UserPath | None = _option("folder and name in one; the extension is the format")
    save_output: bool = Field(True, description="write the outputs to files")
    perf_dump_path: UserPath | None = _option("write timings and memory use to this JSON file")

    @field_validator("output_file_path", mode="before")
    @classmethod
    def _refuse_folder(cls, value: object) -> object:
        if isinstance(value, str) and value.endswith(("/", os.sep)):
            raise ValueError("names a folder; add a file name, or use output_path")
        return value

    @model_validator(mode="after")
    def _check_destination(self) -> Self:
        if self.output_file_path is not None and (self.output_path, self.output_file_name) != (None, None):
            raise RequestError("is a whole path; drop it, or output_path and output_file_name", "output_file_path")
        if not self.save_output and (self.output_file_path or self.output_file_name):
            raise RequestError("is off, so the file name given would not be written; drop one", "save_output")
        if self.output_file_name is not None and Path(self.output_file_name).name != self.output_file_name:
            raise RequestError("is a name with no folder; use output_file_path for a path", "output_file_name")
        return self

    @property
    def folder(self) -> Path:
        return self.output_file_path.parent if self.output_file_path else self.output_path or Path("outputs")

    @property
    def file_name(self) -> str | None:
        return self.output_file_path.name if self.output_file_path else self.output_file_name


Technique = Literal[
    "forecast", "fewer-steps", "block-cache", "cfg-truncation", "int8", "sparse-attention", "tiny-decoder"
]
TECHNIQUES: tuple[Technique, ...] = get_args(Technique)
_Metric = Annotated[Literal["psnr", "ssim", "dinov2", "perceptual"], BeforeValidator(lambda name: str(name).lower())]


class TuneOptions(Schema):
    """The goal, the budget and the files of `impasto tune`."""

    speedup: Annotated[list[Annotated[Float, Field(ge=1, le=100)]], Field(min_length=1), one_or_many] | None = _option(
        "find the most faithful plan with this cut in work or time; several give a plan each"
    )
    min_psnr: Float | None = _option("find the fastest plan with this PSNR, in dB", gt=0, lt=100)
    min_score: Float | None = _option("find the fastest plan with this score in --metric")
    metric: _Metric = Field("psnr", description="how outputs are scored (default: psnr); perceptual is dinov2")
    metric_model: _Source | None = _option("a hub id or folder in place of facebook/dinov2-small")
    coverage: Float | None = _option("the share of outputs, such as 0.9, that must reach the floor; else their mean")
    confidence: Float | None = _option("with which the coverage is established (default: 0.95)", ge=0.5, le=0.9999)
    num_inference_steps: Annotated[list[Int], Field(min_length=1), one_or_many] | None = _option(
        "denoising steps; several give plans for each"
    )
    requests: UserPath | None = _option("a .csv or .jsonl file of rows, each with its own prompt, image or size")
    techniques: Annotated[list[Technique], Field(min_length=1), one_or_many] | None = _option(
        "the ones to search (default: all)"
    )
    budget_minutes: Float | None = _option("the time to spend (default: that of 60 full runs)", gt=0, le=10**6)
    output: UserPath = Field(Path("plan.json"), description="where to write the plan (default: plan.json)")
    report: UserPath | None = _option("an HTML file that shows what was tried, and the plan's worst outputs")

    @property
    def floor(self) -> float | None:
        return self.min_score if self.min_psnr is None else self.min_psnr

    @model_validator(mode="after")
    def _check_goal(self) -> Self:
        if [self.speedup, self.min_psnr, self.min_score].count(None) != 2:
            raise RequestError("give one goal: either --speedup or --min-psnr, or --min-score for another metric")
        if 1 in (self.speedup or ()):
            raise RequestError("must be above 1 for there to be anything to tune", "speedup")
        if self.min_psnr is not None and self.metric != "psnr":
            raise RequestError(f"is a floor for PSNR, and the metric is {self.metric}; give min_score", "min_psnr")
        if self.coverage is not None and self.floor is None:
            raise RequestError("is the share of outputs that reach a floor; give min_psnr or min_score", "coverage")
        if self.coverage is not None and not 0 < self.coverage <= _MAX_COVERAGE:
            cause = (
                "no number of runs shows that every output reaches a floor" if self.coverage == 1 else "it is a share"
            )
            raise RequestError(f"must be above 0 and at most {_MAX_COVERAGE}, as {cause}; try 0.9", "coverage")
        if self.confidence is not None and self.coverage is None:
            raise RequestError("is that of a coverage; give one, or drop it", "confidence")
        return self

"""Which load options apply to a pipeline in memory. Any other is refused, so a new one is never silently ignored."""

from impasto.errors import RequestError
from impasto.models.components import Role
from impasto.options import OFFLOAD_FIELDS, PARALLEL_FIELDS, ModelOptions

EVERY_ROLE: tuple[Role | None, ...] = ("denoiser", "text encoder", "image encoder", "VAE", None)

# The options that apply, each with the roles of the components whose layers it changes or moves.
APPLIED: dict[str, tuple[Role | None, ...]] = {
    **dict.fromkeys(("model_path", "backend", "trust_remote_code", "accelerator_path", "warmup_request"), ()),
    **dict.fromkeys(("batching_max_size", "embedding_cache_mb", "upsampler_path", "tiny_decoder"), ()),
    **dict.fromkeys(("attention_backend_config", "quantization_ignored_layers", "pipeline_class_name"), ()),
    **dict.fromkeys(("device", "dit_precision", *OFFLOAD_FIELDS), EVERY_ROLE),
    **dict.fromkeys(("quantization", "attention_backend", "enable_torch_compile"), ("denoiser",)),
    **dict.fromkeys(("vae_precision", "vae_tiling", "vae_slicing"), ("VAE",)),
    **dict.fromkeys(("controlnet_path", "ip_adapter_image_encoder_path", "textual_inversion_token"), ()),
    **dict.fromkeys(("text_encoder_quantization", "textual_inversion_path"), ("text encoder",)),
    "ip_adapter_path": ("denoiser",),
    "int8_convolutions": ("denoiser", "VAE"),
    "performance_mode": ("denoiser", "VAE", "text encoder"),
}

# What to do in place of each option that does not.
REFUSED: dict[str, str] = {
    **dict.fromkeys(("revision", "variant"), "give it to the pipeline's from_pretrained"),
    **dict.fromkeys(("base_model", "code_path"), "give it to Engine.from_pretrained, with the model's files"),
    **dict.fromkeys(
        ("transformer_weights_path", "text_encoder_path", "vae_path"),
        "load the file with the component's from_single_file, and put that in the pipeline",
    ),
    **dict.fromkeys(PARALLEL_FIELDS, "each rank loads the model's files, so use Engine.from_pretrained"),
    "auto_offload": "give the offload options themselves, or call the pipeline's enable_model_cpu_offload",
    "served_model_name": "drop it, as only a model's files can be served",
}


def refuse_inapplicable(options: ModelOptions) -> None:
    for field in sorted(options.model_fields_set - APPLIED.keys()):
        is_one_rank = field in PARALLEL_FIELDS and field not in options.parallel_fields
        if getattr(options, field) is not False and not is_one_rank:
            raise RequestError(f"does not apply to a pipeline in memory; {REFUSED.get(field, 'drop it')}", field)
    if (method := options.quantization or "").startswith("bnb"):
        remedy = "give a BitsAndBytesConfig to its from_pretrained, or use int8 or fp8"
        raise RequestError(f"{method} quantizes while loading, and the pipeline is loaded; {remedy}", "quantization")

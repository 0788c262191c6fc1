"""The options of SGLang Diffusion 1.0.1 that a command of Impasto's does not have, or whose values differ."""

import os
import re
from pathlib import Path

from impasto.errors import RequestError
from impasto.utils.files import read_data
from impasto.utils.parsing import parse_json, parse_yaml
from impasto.utils.rules import (
    Options,
    Rule,
    Rules,
    as_bool,
    by_value,
    each,
    equals,
    idle_if,
    ignored,
    renamed,
    sets,
    switch,
    unsupported,
)
from impasto.utils.schema import listed

IDLE, IDLE_SWITCH, IDLE_LIST = ignored(), ignored(arity="switch"), ignored(arity="many")
USE_A_PLAN = "use --speedup, or a plan from `impasto tune`"
USE_A_GRAPH = "split the model into stages with `impasto serve --graph diffusion`"
USE_KWARGS = "if the diffusers pipeline has such an argument, give it in --diffusers-kwargs"
AUTO_OFFLOAD = "offload is chosen so that the model fits, or by the offload flags"
USE_SPEED_MODE = "--performance-mode speed turns on whatever measures as faster"
USE_PERF_DUMP = "--perf-dump-path writes the timings"
_WARM_UP = "a server always warms up, and --warmup-request says with what"
_NO_PATHS = "a client can never name a file of the server's"
_USE_FILES = "give a weight file with --transformer-weights-path, --text-encoder-path or --vae-path"
_USE_QUANTIZATION = "use --quantization and --text-encoder-quantization"
_OWN_TILES = "drop it, as diffusers' own tiles are used"
_ONE_PRECISION = "the encoders take --dit-precision, and the VAE takes --vae-precision"

_GROUPS = ("dit", "text_encoder", "image_encoder", "vae")
_SETS = {"all": _GROUPS, "default": _GROUPS[1:], "none": ()}


def _offload(components: object, mode: str) -> dict[str, object]:
    """Return the offload options for SGLang's names of components. Those with no layerwise offload move whole."""
    options: dict[str, object] = {}
    for name in re.findall(r"[^\s,]+", " ".join(map(str, listed(components))).replace("-", "_")):
        group = re.sub(r"_\d+$", "", name).replace("transformer", "dit")
        if group not in (*_GROUPS, *_SETS):
            raise RequestError(f"cannot offload {name}; name some of {', '.join(_GROUPS)}")
        for part in _SETS.get(group, [group]):
            by_layer = mode == "layerwise_offload" and part in ("dit", "text_encoder")
            options[f"{part}_{'layerwise' if by_layer else 'cpu'}_offload"] = mode != "resident"
    return options


def _residency(value: object, _: Options) -> Options:
    entries = [f"{key}={mode}" for key, mode in value.items()] if isinstance(value, dict) else listed(value)
    options: dict[str, object] = {}
    for entry in re.findall(r"[^\s,]+", " ".join(map(str, entries))):
        name, _equals, mode = entry.replace("-", "_").partition("=")
        if mode not in ("resident", "component_offload", "snapshot_offload", "layerwise_offload"):
            raise RequestError(f"should be COMPONENT=MODE, such as dit=layerwise-offload, not {entry!r}")
        options |= _offload(name, mode)
    return options


def json_value(name: str) -> Rule:
    return Rule(lambda value, _: {name: parse_json(value, "it") if isinstance(value, str) else value})


def _attention_config(value: object, _: Options) -> Options:
    """Read the settings from JSON, from a file, or from `key=value` pairs with commas between them."""
    if isinstance(value, str) and os.path.isfile(value):
        value = read_data(Path(value), "attention_backend_config")
    elif isinstance(value, str) and re.match(r"\w+=", value):
        pairs = (pair.partition("=") for pair in re.split(r",\s*(?=\w+=)", value))
        value = {key: parse_yaml(text, key) for key, _equals, text in pairs}
    elif isinstance(value, str):
        value = parse_json(value, "it")
    return {"attention_backend_config": value}


def _has_dit_precision(value: object, given: Options) -> bool:
    return all(precision == given.get("dit_precision") for precision in listed(value))


_OWN_ATTENTION = """
    sliding_tile_attn sparge_attn video_sparse_attn video_sparse_attn_h3 hybrid_window_attn_h3 sparse_video_gen_2_attn
    vmoba_attn sla_attn sage_sla_attn laser_attn ascend_sparse_attn block_sparse_attn rain_fusion_attn
    subblock_sparse_attn cube_sparse_attn"""
ATTENTION_BACKEND = by_value(
    {
        "fa2": sets(attention_backend="flash"),
        **each("torch_cudnn_sdpa dynamic_cudnn_sdpa", sets(attention_backend="_native_cudnn")),
        **each(_OWN_ATTENTION, unsupported("sol_attn is the sparse attention here")),
        **each("sage_attn_3 aiter_sage aiter_quant fp8_fa_sm120", unsupported("use sage or int8_attention")),
        **each("flashinfer_fa2 amx_attn", unsupported("use flash or native")),
    },
    renamed("attention_backend"),
)
_QUANTIZATION = by_value({"convrot_int8": sets(quantization="int8-matmul")}, renamed("quantization"))
_OTHER_CACHES = "tea_cache mag_cache sea_cache step_cache"
CACHE_BACKEND = by_value(each(_OTHER_CACHES, unsupported(f"use cache_dit, or {USE_A_PLAN}")), renamed("cache_backend"))

# Options that Impasto has too, and that take further values there.
VALUES: Rules = {
    "attention_backend": ATTENTION_BACKEND,
    "attention_backend_config": Rule(_attention_config),
    "backend": by_value({"sglang": ignored("the diffusers pipeline runs")}, renamed("backend")),
    "cache_backend": CACHE_BACKEND,
    "performance_mode": by_value(
        {"auto": sets(performance_mode="manual"), "memory": ignored(AUTO_OFFLOAD)}, renamed("performance_mode")
    ),
    "quantization": _QUANTIZATION,
}

_APPLIED: Rules = {
    "model": renamed("model_path"),
    "pipeline": renamed("pipeline_class_name"),
    "mode": VALUES["performance_mode"],
    "diffusers_attention_backend": ATTENTION_BACKEND,
    "prompt_file_path": renamed("prompt_path"),
    "image_paths": renamed("image_path", "many"),
    "num_outputs": renamed("num_outputs_per_prompt"),
    "scheduler_class_override": renamed("scheduler"),
    "720p": switch(width=1280, height=720),
    "1080p": switch(width=1920, height=1080),
    "2k": switch(width=2560, height=1440),
    "4k": switch(width=3840, height=2160),
    "enable_cache_dit": Rule(lambda value, _: {"cache_backend": "cache_dit" if as_bool(value) else "none"}, "switch"),
    "cache_dit_params": json_value("cache_dit_params"),  # variables.py merges them with the variables
    "light_decoder_path": renamed("tiny_decoder"),
    **each(
        "vae_decoder default_vae_decoder",
        by_value(
            {"light": sets(use_tiny_decoder=True), "full": sets(use_tiny_decoder=False)},
            unsupported("give full or light", "full"),
        ),
    ),
    "vae_config.use_tiling": renamed("vae_tiling", "switch"),
    **each("component_weights_paths.transformer dit_weights_path", renamed("transformer_weights_path")),
    **each("component_weights_paths.text_encoder text_encoder_weights_path", renamed("text_encoder_path")),
    **each("component_weights_paths.vae vae_weights_path", renamed("vae_path")),
    **each("component_quantizations.transformer transformer_quantization", _QUANTIZATION),
    "component_precisions.transformer": renamed("dit_precision"),
    "component_precisions.vae": renamed("vae_precision"),
    "cpu_offload_components": Rule(lambda value, _: _offload(value, "component_offload"), "many"),
    **each(
        "layerwise_offload_components layerwise_offload_modules",
        Rule(lambda value, _: _offload(value, "layerwise_offload"), "many"),
    ),
    "component_residency": Rule(_residency, "many"),
    **each(
        "cfg_parallel_size cfg_parallel_degree",
        by_value(
            {1: sets(enable_cfg_parallel=False), 2: sets(enable_cfg_parallel=True)},
            unsupported("CFG parallelism has two groups, so give 1 or 2", 1),
        ),
    ),
    **each("dp_size dp data_parallel_size", by_value({1: IDLE}, renamed("dp_size"))),
    "disable_conditioning_cache": switch(embedding_cache_mb=0),
    "conditioning_cache_max_size_mb": idle_if(
        lambda _, given: equals(given.get("disable_conditioning_cache"), True), renamed("embedding_cache_mb")
    ),
    "http_graceful_shutdown_timeout": renamed("drain_timeout"),
}

# These change no output here: they tune what Impasto does in its own way, or a feature that is refused if it is on.
_ACCEPTED: Rules = {
    **each(
        """pin_cpu_memory offload_during_compile regional_compile direct_gpu_weight_loading disable_autocast vae_sp
        component_direct_gpu_weight_loading* enable_nccl_nvls enable_sequence_shard adjust_frames strict_ports
        enable_metrics enable_batching_metrics sleep_on_idle async_output_save log_requests enable_cache_report debug
        return_frames return_file_paths_only no_override_protected_fields suppress_logs load_diffusion_decoder
        diffusion_decoder_tiling diffusion_decoder_parallel_tiling enable_vae_conv3d_winograd quantization_act_unsigned
        kv_cache_quant_asymmetric rollout_log_prob_no_const rollout_debug_mode profile_all_stages
        vae_config.load_encoder vae_config.load_decoder vae_config.use_parallel_* minimax_h3_adaln_online
        sp_split_auto return_image_bytes""",
        IDLE_SWITCH,
    ),
    **each("numa_node bcg_* log_requests_target uvicorn_access_log_exclude_prefixes data_type", IDLE_LIST),
    **each(
        """master_port nccl_port scheduler_port dist_timeout dist_init_addr node_rank scheduler_rpc_timeout hsdp_*
        encoder_parallel batching_delay_ms webui_port input_save_path max_device_loras lora_merge_mode request_id
        log_requests_level log_requests_format otlp_* media_url_timeout num_profiled_timesteps light_decoder_arch
        dit_offload_prefetch_size layerwise_prefetch_size ltx2_two_stage_device_mode vae_config.parallel_decode_mode
        dit_config.torch_compile_mode dit_config.prefix minimax_h3_adaln_* action_session_gpu_budget_mib
        disagg_timeout disagg_max_slots_per_instance disagg_dispatch_policy disagg_transfer_pool_size
        disagg_p2p_hostname disagg_ib_device encoder_tp denoiser_tp denoiser_sp denoiser_ulysses denoiser_ring
        decoder_sp srt_encoder_timeout srt_encoder_connect*_timeout kv_cache_quant_* quantization_precision
        quantization_rank teacache_params spectrum_* taylor_order history_size window_size flex_window
        progressive_levels progressive_delta frame_interpolation_* upscaling_* rollout_* auto_duration_m*_seconds
        moba_config_path sr_num_steps scheduler_ports model_loaded supported_resolutions""",
        IDLE,
    ),
    # Only a server reads these, there as here.
    **each("host port api_key log_level", IDLE),
    "allowed_media_domains": IDLE_LIST,
    "model_type": unsupported("serve a language model with a stage graph", "auto", "diffusion"),
    "base_gpu_id": ignored("in SGLang it places only a role of a split model, and --gpu-ids chooses the GPUs", 0),
    "w": ignored("it is a setting of SGLang's Spectrum, and --width is the output's"),
    "preview_interval": ignored("`Engine.submit` and a server's requests can ask for previews", 0),
    "allow_dynamic_batching": ignored("--batching-max-size bounds a batch, and 1 is off", True),
    "model_id": ignored("the model is known by its configs, and --served-model-name names it in the API"),
    "task_type": ignored("the pipeline is chosen from the inputs, or by --pipeline-class-name"),
    "quality": ignored(f"to trade fidelity for speed, {USE_A_PLAN}", "lossless", "exact", "extra-high"),
    "output_path": ignored("a server keeps its outputs in --state-dir"),
    "use_fsdp_inference": ignored(f"{AUTO_OFFLOAD}, and --tp-size shards the weights", False),
    **each("dit_layerwise_residen* layerwise_residen*", ignored("two blocks at a time are on the device", 0)),
    **each("enable_breakable_cuda_graph enable_attention_backend_autotune", ignored(USE_SPEED_MODE, False)),
    "warmup": ignored(_WARM_UP, False),
    "warmup_mode": ignored(_WARM_UP, "server"),
    "warmup_resolutions": ignored(_WARM_UP, arity="many"),
    **each("warmup_steps warmup_num_frames warmup_sampling_params", ignored(_WARM_UP, 1)),
    **each("batching_mode batching_config", ignored("--batching-max-size bounds a batch, and 1 is off", "dynamic")),
    **each("profile enable_layerwise_nvtx_marker", ignored(USE_PERF_DUMP, False)),
    "enable_trace": ignored("a server's metrics are at /metrics", False),
    "webui": ignored("a server always has its playground", False),
    "allowed_local_media_paths": ignored(_NO_PATHS, arity="many"),
    "allow_local_media_files": ignored(_NO_PATHS, False),
    "no_allow_local_media_files": IDLE_SWITCH,
    "allow_private_media_hosts": ignored("only the hosts in --allowed-media-domains are fetched from", False),
    "media_url_max_file_size_mb": ignored("--max-body-mb bounds all that a request fetches"),
}

_REFUSED: Rules = {
    **each("enable_teacache enable_spectrum", unsupported(USE_A_PLAN, False)),
    "progressive_mode": unsupported(USE_A_PLAN, "fullres"),
    "cfg_gate_step": unsupported("use the cfg_truncation accelerator, with --accelerators", 1),
    **each("step_precision quantization_overrides", unsupported("use --quantization-ignored-layers")),
    "enable_svdquant": unsupported(_USE_QUANTIZATION, False),
    **each("component_quantization* *_quantization dit_config.quant_config", unsupported(_USE_QUANTIZATION)),
    **each(
        "kv_cache_quant kv_cache_quant_config nunchaku_config ulysses_comm_quantization", unsupported("drop it", "off")
    ),
    **each(
        "model_paths component_paths* component_weights_paths* *_weights_path transformer*_path text_encoder_*_path",
        unsupported(_USE_FILES),
    ),
    **each("spatial_upsampler_path latent_upsampler_path", unsupported("use --upsampler-path")),
    "distilled_lora_path": unsupported("use --lora-path with --lora-target stage_2"),
    **each("model_subfolder model_variant", unsupported("give the folder of that pipeline as the model")),
    **each(
        "text_encoder_precisions image_encoder_precision component_precisions*",
        idle_if(_has_dit_precision, unsupported(_ONE_PRECISION)),
    ),
    "vae_decode_precision": idle_if(
        lambda value, given: value == given.get("vae_precision"), unsupported("use --vae-precision")
    ),
    **each("allow_cudnn_tf32 allow_bf16_reduced_precision_reduction", unsupported("torch's defaults apply", True)),
    **each("component_attention_backend* attention_backend_override", unsupported("use --attention-backend")),
    "skip_softmax_params": unsupported("sol_attn is the sparse attention here"),
    "vae_config.tile_sample_min_num_frames": unsupported(_OWN_TILES, 16),
    "vae_config.tile_sample_stride_num_frames": unsupported(_OWN_TILES, 12),
    "vae_config.tile_sample_min_*": unsupported(_OWN_TILES, 256),
    "vae_config.tile_sample_stride_*": unsupported(_OWN_TILES, 192),
    "vae_config.blend_num_frames": unsupported(_OWN_TILES, 0),
    "vae_config.use_temporal_tiling": unsupported(_OWN_TILES, True),
    **each("pipeline_config pipeline_config_path text_encoder_configs", unsupported("give its settings as flags")),
    "embedded_cfg_scale": unsupported("give it as --guidance-scale, and the CFG scale as --true-cfg-scale"),
    "dmd_denoising_steps": unsupported("give `timesteps` or `sigmas` in --diffusers-kwargs"),
    "sound_duration": unsupported("a video's sound lasts as long as its frames, and --audio-length is for audio alone"),
    "pose_video_path": unsupported("use --media pose_video=FILE"),
    "lora_alpha": unsupported("multiply --lora-scale by alpha / rank"),
    "lora_target_modules": unsupported("a LoRA applies to all the layers that it has"),
    "lora_paths": unsupported("use --lora-path with --lora-nickname"),
    "allow_request_lora_paths": unsupported("register LoRAs with --lora-path", False),
    **each("enable_frame_interpolation enable_upscaling", unsupported("process the saved output afterwards", False)),
    "output_quality": unsupported("drop it, or encode the saved output again", "default"),
    **each("output_compression x264_preset", unsupported("drop it, or encode the saved output again")),
    **each("rollout return_trajectory_latents return_trajectory_decoded", unsupported("drop it", False)),
    "nnodes": unsupported("run `impasto serve` with --ray-address", 1),
    "pp_size": unsupported("use --tp-size or --dit-layerwise-offload", 1),
    "kv_gather_degree": unsupported("use --ulysses-degree or --ring-degree", 1),
    "disagg_mode": unsupported(USE_A_GRAPH, False),
    "comfyui_mode": unsupported("drop it", False),
    "lora": unsupported("give lora_path or lora_nickname, with lora_scale"),
    "disagg_role": unsupported(USE_A_GRAPH, "monolithic"),
    **each(
        "disagg_server_addr *encoder_urls denoiser_urls decoder_urls stage_deployment stage_node stage_role "
        "stage_endpoint",
        unsupported(USE_A_GRAPH),
    ),
    **each("srt_encoder_url pe_server_url prompt_enhancer_config", unsupported("the pipeline's own encoders run")),
    "admin_api_key": renamed("admin_key"),
    "media_gateway_key_file": unsupported("use --api-key or --api-keys"),
    "request_time_limit": unsupported("bound requests with --max-steps, --max-pixels and --max-frames"),
    # The arguments of single models.
    "cfg_normalization": unsupported(USE_KWARGS, 0),
    **each("use_diffusion_decoder auto_duration num_frames_round_down streaming", unsupported(USE_KWARGS, False)),
    **each(
        """enable_cfg_renorm cfg_renorm_min enable_prompt_rewrite action action_* raw_action_dim domain_id domain_name
        translation_speed rotation_speed_deg pitch_limit_deg sr_* num_clip bot_task system_prompt resolution task
        target conditions condition_inputs refiner_chunked num_frame_per_block realtime_* flux3_*""",
        unsupported(USE_KWARGS),
    ),
}

FLAGS: Rules = {**_APPLIED, **_ACCEPTED, **_REFUSED}

# Keys that a config file may hold, and that change nothing there. A server ignores those of a request.
CONFIG_KEYS: Rules = {
    "precision": ignored("SGLang ignores it too; --dit-precision sets the denoiser's"),
    **each(
        """prompt prompt_path image_path seed num_outputs_per_prompt output_file_name save_output perf_dump_path""",
        ignored("it is for `impasto generate`"),
    ),
}

"""The flags of vLLM-Omni 0.30.0 that Impasto does not have, apart from those that SGLang has too."""

from impasto.peers.sglang_flags import (
    ATTENTION_BACKEND,
    AUTO_OFFLOAD,
    IDLE,
    IDLE_SWITCH,
    USE_PERF_DUMP,
    USE_SPEED_MODE,
    json_value,
)
from impasto.utils.rules import Options, Rules, by_value, each, equals, idle_if, ignored, renamed, switch, unsupported
from impasto.utils.schema import listed

_USE_A_GRAPH = "serve a model of several stages with --graph (docs/reference/moving.md)"


def _is_plain_lora(backend: object, given: Options) -> bool:
    """Return whether the LoRAs mean the same here. `distill` gives each transformer one file, and ignores the scale."""
    is_one = len(listed(given.get("lora_path")) or []) < 2
    is_unscaled = all(equals(scale, 1) for scale in listed(given.get("lora_scale")) or [])
    return backend != "distill" or (is_one and is_unscaled)


_APPLIED: Rules = {
    "usp": renamed("ulysses_degree"),
    "ring": renamed("ring_degree"),
    **each("tensor_parallel_size tp", renamed("tp_size")),
    "dtype": by_value({"auto": IDLE}, renamed("dit_precision")),
    "enable_cpu_offload": switch(dit_cpu_offload=True, text_encoder_cpu_offload=True),
    "enable_layerwise_offload": switch(dit_layerwise_offload=True),
    "vae_use_slicing": renamed("vae_slicing", "switch"),
    "vae_use_tiling": renamed("vae_tiling", "switch"),
    "diffusion_attention_backend": ATTENTION_BACKEND,
    "model_class_name": renamed("pipeline_class_name"),
    "diffusers_call_kwargs": json_value("diffusers_kwargs"),
    "max_generated_image_size": renamed("max_pixels"),
}

_ACCEPTED: Rules = {
    **each(
        """omni enable_sleep_mode enforce_eager step_execution log_stats disable_log_stats enable_cache_dit_summary
        async_chunk no_async_chunk *diffusion_compile_dynamic *ulysses_a2a_permute fa_deterministic force_cutlass_fp8
        disable_multithread_weight_load enable_broadcast_weight_load dlo_*use_allgather enable_orch_monitor""",
        IDLE_SWITCH,
    ),
    **each(
        """stage_init_timeout init_timeout batch_timeout shm_threshold_bytes replica_id omni_lb_policy ulysses_mode
        omni_heartbeat_timeout diffusion_compile_granularity request_batch_max_wait_ms num_weight_load_threads
        vae_fast_path vae_parallel_mode dlo_* host_weight_runtime_* fastvideo_vsa_topk
        diffusion_kv_cache_skip_* forced_aligner_* tts_max_instructions_length robot_openpi_idle_timeout
        video_output_transport""",
        IDLE,
    ),
    **each("vae_patch_parallel_size text_encoder_tp_size", ignored("the encoders and the VAE run on one rank", 1)),
    "use_hsdp": ignored(f"{AUTO_OFFLOAD}, and --tp-size shards the weights", False),
    "gpu_memory_utilization": ignored(AUTO_OFFLOAD),
    "max_num_seqs": ignored("--batching-max-size bounds a batch"),
    "compilation_config": ignored(USE_SPEED_MODE),
    **each("enable_diffusion_pipeline_profiler enable_ar_profiler", ignored(USE_PERF_DUMP, False)),
    "log_file": ignored("the log goes to standard error"),
    "worker_backend": ignored("--ray-address alone puts the workers on Ray", "multi_process"),
}

_REFUSED: Rules = {
    # The last three are keys of its files, and of SGLang-Omni's.
    **each(
        """deploy_config strategy_config stage_configs_path stage_overrides stage_id omni_master_* omni_replica_address
        oma omp ora stages stage_args config_cls""",
        unsupported(_USE_A_GRAPH),
    ),
    "lora_backend": idle_if(
        _is_plain_lora,
        unsupported("drop it and --lora-scale, and give each file's transformer in --lora-target", "peft"),
    ),
    "omni_dp_size_local": unsupported("use --dp-size", 1),
    "allgather_degree": unsupported("use --ulysses-degree or --ring-degree", 1),
    "diffusion_load_format": unsupported("the diffusers pipeline runs", "default", "diffusers"),
    **each("diffusers_load_kwargs custom_pipeline_args", unsupported("use --dit-precision, --variant or --revision")),
    "diffusion_quantization_config": unsupported("use --quantization and --quantization-ignored-layers"),
    **each("diffusion_attention_config* dac*", unsupported("use --attention-backend and --attention-backend-config")),
    "diffusion_kv_cache_dtype": unsupported("use --attention-backend int8_attention", "auto", "float"),
    "diffusion_offload_config": unsupported("use --dit-cpu-offload, --dit-layerwise-offload and the like"),
    "enable_distributed_layerwise_offload": unsupported("use --dit-layerwise-offload", False),
    "default_sampling_params": unsupported("give each default as a flag, such as --num-inference-steps"),
    "auxiliary_text_encoder": unsupported("give a checkpoint that holds all its encoders"),
    **each("diffusion_streaming_output no_guardrails", unsupported("drop it", False)),
    "forced_aligner": unsupported("drop it"),
    "ssl_*": unsupported("put a proxy with TLS in front of the server"),
}

FLAGS: Rules = {**_APPLIED, **_ACCEPTED, **_REFUSED}

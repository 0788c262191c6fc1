"""Commands, config files and variables that were written for SGLang Diffusion, vLLM-Omni or cache-dit."""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import yaml
from PIL import Image

from impasto.accelerators.block_cache.settings import load_options_in, read_cache_file
from impasto.cli.main import _parser
from impasto.engine.open_model import open_model
from impasto.errors import RequestError
from impasto.models.components import skeleton
from impasto.models.transforms.ignored_layers import layers_to_quantize

from helpers import GENERATE, PROMPT, error_line

CACHE = "SGLANG_CACHE_DIT_"


@pytest.fixture
def read(cli, monkeypatch):
    """Return a function that runs a command up to where its model would be opened. The run has its `options`."""

    def run(line, **variables):
        found = {}
        with monkeypatch.context() as patch:
            patch.setattr("impasto.cli.main._dispatch", lambda command, values: found.update(values))
            for name, value in variables.items():
                patch.setenv(name, value)
            result = cli(*shlex.split(line))
        result.options = {name: value for name, value in found.items() if (name, value) != ("model_path", "demo")}
        assert result.status or found["model_path"] == "demo"
        return result

    return run


def write(name, **content):
    Path(name).write_text(yaml.safe_dump(content, sort_keys=False))


@pytest.mark.parametrize(
    ("line", "options"),
    [
        ("generate --pin-cpu-memory demo --pp-size 1 --enable-teacache false --upscaling-scale 2 --port 1", {}),
        ("generate demo --lora-nickname default --lora-scale 1.0 --dp-size 1 --quality exact", {}),
        ("generate --model demo --720p --num_outputs=2", dict(width=1280, height=720, num_outputs_per_prompt="2")),
        ("generate --prompt a --return-frames demo --prompt '-b c'", dict(prompt=["a", "-b c"])),
        ("generate --seed 1 -- demo", dict(seed="1")),
        ("generate demo --cfg-parallel-size 2 --base-gpu-id 0", dict(enable_cfg_parallel=True)),
        ("generate demo --vae-precision fp32 --vae-decode-precision fp32", dict(vae_precision="fp32")),
        ("serve --lora-backend distill demo --lora-path a", dict(lora_path=["a"])),
        ("generate demo --vae-config.use-tiling --vae-config.tile-sample-min-height 256", dict(vae_tiling=True)),
        (
            "generate demo --attention-backend-config tau=1.5,dense_layers=0,1",
            dict(attention_backend_config={"tau": 1.5, "dense_layers": "0,1"}),
        ),
        (
            "serve demo --layerwise-offload-components dit vae --component-residency text_encoder=resident",
            dict(dit_layerwise_offload=True, vae_cpu_offload=True, text_encoder_cpu_offload=False),
        ),
        ("serve --omni demo --usp 2 -tp 2 --enable-sleep-mode", dict(ulysses_degree="2", tp_size="2")),
        (
            "serve demo --enable-cpu-offload --max-generated-image-size 99",
            dict(dit_cpu_offload=True, text_encoder_cpu_offload=True, max_pixels="99"),
        ),
    ],
)
def test_flags_are_applied_or_accepted(line, options, read):
    run = read(line)
    assert (run.status, run.err, run.options) == (0, "", options)


def test_a_note_names_a_flag_that_was_expected_to_do_something(read):
    run = read("serve demo --warmup-mode off --warmup-resolutions 64x64 32x32 --output-path out")
    assert (run.status, run.options) == (0, {})
    assert run.err.splitlines() == [
        "impasto: note: --warmup-mode, --warmup-resolutions: no effect here; a server always warms up, and "
        "--warmup-request says with what",
        "impasto: note: --output-path: no effect here; a server keeps its outputs in --state-dir",
    ]


@pytest.mark.parametrize(
    ("line", "note"),
    [
        ("generate demo --base-gpu-id 2", "--base-gpu-id: no effect here"),
        ("generate demo --w 512", "--width"),
        ("generate demo --prompt a b --image-path a.png b.png", "each prompt gets all the images"),
    ],
)
def test_a_note_says_what_may_have_been_meant_otherwise(line, note, read):
    run = read(line)
    assert run.status == 0 and note in run.err and "device" not in run.options


def test_sglangs_fields_without_flags_are_accepted_at_their_defaults(read):
    off = dict.fromkeys(["sp_split_auto", "comfyui_mode", "disagg_mode", "return_image_bytes"], False)
    empty = {name: {} for name in ("component_attention_backend_roles", "model_paths", "condition_inputs")}
    write("c.yaml", preview_interval=0, **off, **empty)
    run = read("generate demo --config c.yaml")
    assert (run.status, run.err, run.options) == (0, "", {})


def test_a_config_file_of_sglangs_serves_both_commands(read):
    nested = dict(load_encoder=False, tile_sample_min_width=256)
    write("c.yaml", model_path="demo", prompt="a", num_outputs=None, vae_sp=True, vae_config=nested, unset=None, usp=2)
    assert read("generate --config c.yaml --ulysses-degree 4").options == dict(prompt="a", ulysses_degree="4")
    served = read("serve --config c.yaml")
    assert served.options == dict(ulysses_degree=2) and "prompt: no effect here" in served.err


def test_one_error_lists_everything_and_one_round_mends_it(read):
    flags = {"--enable-teacache": "", "--hieght": "8", "--usp": "x", "--diffusers-kwargs": "{", "--width": "0"}
    config = dict(pp_size=2, no_such_key=1, num_frames="many")
    cache = dict(enable_dmd=True, Fn_compute_blocks=0, max_warmup_steps="x")
    variables = {"SGLANG_CLOUD_STORAGE_TYPE": "s3", "SGLANG_DIFFUSION_CFG_GATE_STEP": "0.5"}
    kept = "generate demo --config c.yaml --cache-dit-config cache.yaml --pin-cpu-memory"
    write("c.yaml", nnodes=1, **config)
    write("cache.yaml", cache_config=cache | {"dmd_rank": 2}, parallelism_config={"ulysses_float8": True})
    run = read(f"{kept} {' '.join(f'{name} {value}' for name, value in flags.items())}", **variables)
    first, *lines = run.err.splitlines()
    faults = [*flags, "pp_size", "no_such_key", "--num-frames", *cache, "ulysses_float8", *variables]
    assert (run.status, first) == (2, f"impasto: error: {len(faults)} things must change:")
    assert [sum(fault in line for line in lines) for fault in faults] == [1] * len(lines)
    write("c.yaml", nnodes=1)
    write("cache.yaml", cache_config={"dmd_rank": 2})
    assert read(kept).status == 0


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("serve demo --usp 2 --ulysses-degree 4", "--usp: disagrees with ulysses_degree"),
        ("serve demo --usp", "--usp: expected one argument"),
        ("serve demo --num-outputs 2", "--num-outputs: is not for `impasto serve`"),
        ("serve demo --admin-api-key clé", "--admin-api-key: should be one or more ASCII characters"),
        ("serve demo --cache-backend tea_cache", "--speedup"),
        ("serve demo --max-replicas x --min-replicas 1", "--max-replicas: should be a valid integer"),
        ("generate demo --attention-backend video_sparse_attn", "sol_attn"),
        ("generate demo --cpu-offload-components wheel", "cannot offload wheel"),
        ("generate demo -w 512", "there is no flag -w; use --width"),
        ("serve demo --lora-backend distill --lora-path a b", "--lora-target"),
        ("serve demo --lora-backend distill --lora-path a --lora-scale 0.5", "--lora-backend"),
        ("generate demo --kv-cache-quant-config int4", "is not supported"),
        ("generate --wheel demo", "there is no flag --wheel"),
        ("info demo --pin-cpu-memory", "there is no flag --pin-cpu-memory"),
    ],
)
def test_a_single_fault_is_one_line(line, message, read):
    assert message in error_line(read(line))


def test_the_list_of_faults_is_bounded(read):
    write("c.yaml", **{f"key{n}": 1 for n in range(150)})
    assert len(read("generate demo --config c.yaml").err.splitlines()) == 101


def test_a_record_cannot_set_an_option_by_a_peers_name(read, monkeypatch):
    monkeypatch.setattr("impasto.cli.config.read_record", lambda path: {"model_path": "demo", "usp": 2})
    assert "sets usp, which is no option here" in error_line(read("generate --config a.png"))


def test_the_help_has_only_our_own_flags():
    parser = _parser("generate")
    assert "--pin-cpu-memory" not in parser.format_help() and "--enable-teacache" not in parser.format_help()


ON = dict(cache_backend="cache_dit")


@pytest.mark.parametrize(
    ("flags", "variables", "options"),
    [
        ("", dict(FN="2", DMD="1"), {}),
        ("", dict(ENABLED="0", FN="2"), {}),
        ("", dict(ENABLED="True", SCM_PRESET="none", SCM_CACHE_BINS="1", DMD_RANK="3"), ON),
        ("--enable-cache-dit false", dict(ENABLED="1"), dict(cache_backend="none")),
        ("--speedup 2", dict(ENABLED="1", FN="2"), dict(speedup="2")),
        ("--accelerators {}", dict(ENABLED="1"), ON | dict(accelerators={})),
        ("--enable-cache-dit", dict(TAYLORSEER="on"), ON | dict(cache_config={"enable_taylorseer": True})),
        (
            "",
            dict(ENABLED="1", SCM_PRESET="fast", SCM_COMPUTE_BINS="3, 1", SCM_CACHE_BINS="2"),
            ON | dict(cache_config={"scm_compute_bins": [3, 1], "scm_cache_bins": [2]}),
        ),
        (
            """--cache-dit-params '{"Fn_compute_blocks": 3, "scm_preset": "slow"}'""",
            dict(ENABLED="1", FN="2", SECONDARY_FN="4", SECONDARY_MC="1", SCM_COMPUTE_BINS="3", SCM_CACHE_BINS="2"),
            ON
            | dict(
                cache_config={
                    "Fn_compute_blocks": 3,
                    "steps_computation_mask": "slow",
                    "secondary": {"max_continuous_cached_steps": 1},
                }
            ),
        ),
    ],
)
def test_the_cache_variables_lie_beneath_the_flags(flags, variables, options, read):
    run = read(f"serve demo {flags}", **{CACHE + name: value for name, value in variables.items()})
    assert (run.status, run.options) == (0, options)


@pytest.mark.parametrize(
    ("line", "variable"),
    [
        ("tune demo --speedup 2", "ENABLED"),
        ("info demo", "ENABLED"),
        ("serve --graph diffusion --model-path demo --port x", "ENABLED"),
        ("bench model demo --rounds x", "ENABLED"),
        ("serve demo", "FN"),
    ],
)
def test_a_variable_that_is_not_applied_is_named(line, variable, read):
    assert f"note: {CACHE}{variable}: no effect here" in read(line, **{CACHE + variable: "1"}).err


def test_bad_variables_are_named(read):
    run = read("serve demo", **{f"{CACHE}ENABLED": "1", f"{CACHE}FN": "x", f"{CACHE}SECONDARY_DMD": "true"})
    assert sorted(line.split(":")[0].strip() for line in run.err.splitlines()[1:]) == [
        f"{CACHE}FN",
        f"{CACHE}SECONDARY_DMD",
    ]


def test_other_variables_are_named_without_their_values(read):
    run = read("serve demo", SGLANG_S3_SECRET_ACCESS_KEY="hidden", DIFFUSION_ATTENTION_BACKEND="TORCH_SDPA")
    assert run.options == dict(attention_backend="TORCH_SDPA")
    assert "SGLANG_S3_SECRET_ACCESS_KEY: no effect here" in run.err and "hidden" not in run.err


def test_a_variable_is_reported_and_recorded_and_leaves_a_record_alone(cli, monkeypatch):
    flags = [*GENERATE, "--prompt", PROMPT, "--num-inference-steps", 5, "--seed", 0, "--pin-cpu-memory"]
    flags += ["--image-encoder-cpu-offload"]  # the demo has none
    settings = dict(residual_diff_threshold=1.0, max_warmup_steps=2)
    assert cli(*flags, "--output-file-path", "plain.png").status == 0
    assert cli(*flags, "--cache-config", json.dumps(settings), "--output-file-path", "flag.png").status == 0
    for name, value in dict(ENABLED="true", RDT="1", WARMUP="2").items():
        monkeypatch.setenv(CACHE + name, value)
    assert f"{CACHE}WARMUP: the block cache is on" in cli(*flags, "--output-file-path", "variable.png").err
    assert "no effect here" in cli("generate", "--config", "plain.png", "--output-file-path", "again.png").err
    plain, flag, variable, again = (Image.open(f"{name}.png") for name in ("plain", "flag", "variable", "again"))
    assert np.array_equal(variable, flag) and np.array_equal(again, plain) and not np.array_equal(variable, plain)
    assert json.loads(variable.text["impasto"])["cache_config"] == settings


@pytest.mark.parametrize(
    ("parallelism", "given", "options"),
    [
        (dict(ulysses_size="auto", ulysses_anything=True), {}, {}),
        (dict(ulysses_size="auto", ring=2), dict(num_gpus=8), dict(ulysses_degree=4, ring_degree=2)),
        (dict(tp_size="auto"), dict(gpu_ids=[0, 1, 2, 3], enable_cfg_parallel=True), dict(tp_size=2)),
        (
            dict(parallel_kwargs=dict(attention_backend="native", extra_parallel_modules=["vae"])),
            {},
            dict(attention_backend="native"),
        ),
    ],
)
def test_cache_dits_parallelism(parallelism, given, options):
    assert (
        load_options_in(read_cache_file({"parallelism_config": parallelism}), {"model_path": "demo"} | given) == options
    )


def test_an_auto_size_takes_the_ranks_that_cfg_parallelism_would_get():
    file = {"parallelism_config": {"ulysses_size": "auto"}}
    processor = open_model(dict(model_path="demo", device="cpu", num_gpus=2, cache_dit_config=file))
    assert processor.checkpoint.options.ulysses_degree == 2


def test_cache_dits_excluded_layers_are_parts_of_names():
    settings = dict(quant_type="int8_weight_only", exclude_layers=["embedder", "mod", "_out"])
    file = {"quantize_config": dict(components_to_quantize={"transformer": settings}, verbose=False)}

    def quantized(**options):
        checkpoint = open_model(dict(model_path="demo", device="cpu", **options)).checkpoint
        return {*layers_to_quantize(checkpoint.options, skeleton(checkpoint, "transformer"))}

    every = quantized(quantization="int8")
    assert quantized(cache_dit_config=file) == {path for path in every if not re.search("embedder|_out", path)} != every


def test_the_engine_lists_all_the_faults_of_cache_dits_file():
    file = dict(cache_config=dict(enable_foca=True), quantize_config=dict(quant_type="svdq_int4_r128_dq"))
    with pytest.raises(RequestError, match=r"^cache_dit_config: 2 things must change.*enable_foca.*quant_type"):
        open_model(dict(model_path="demo", cache_dit_config=file))


@pytest.mark.parametrize(
    ("content", "peer"),
    [
        (dict(stages=[dict(stage_id=0, devices="0")]), "vLLM-Omni"),
        (dict(stage_args=[dict(stage_id=0)]), "vLLM-Omni"),
        (dict(stages=[dict(name="a", factory_path="a.b")]), "SGLang-Omni"),
        (dict(config_cls="Qwen3OmniSpeechPipelineConfig", model_path="./qwen"), "SGLang-Omni"),
    ],
)
def test_a_peers_stage_file_is_explained(content, peer, cli):
    write("stages.yaml", **content)
    line = error_line(cli("graph", "check", "stages.yaml"))
    assert peer in line and "qwen-omni" in line

"""The block cache, with cache-dit as its oracle."""

import json
from contextlib import contextmanager
from pathlib import Path

import cache_dit
import diffusers
import numpy as np
import pytest
import torch
import yaml
from forecasting import forecast_in
from PIL import Image

from impasto import Engine, ImpastoWarning, RequestError
from impasto.accelerators.block_cache.settings import block_config, named_mask, read_cache_file
from impasto.request import Request

import tiny
from helpers import GENERATE, PROMPT, STANDARD_CALL, arrays, close, error_line, psnr, same, stock

SERVERS = dict(Fn_compute_blocks=1, residual_diff_threshold=0.24, max_warmup_steps=4, max_continuous_cached_steps=3)
ALWAYS = dict(residual_diff_threshold=1, max_warmup_steps=2, max_continuous_cached_steps=2)
TRANSFORMERS = [family for family in tiny.ALL_CALLS if family not in tiny.UNETS]


@contextmanager
def blocks_run(pipe):
    """The names of the blocks that really run, in order."""
    ran, handles = [], []
    for part in ("transformer", "transformer_2"):
        for name, blocks in getattr(getattr(pipe, part, None), "named_children", list)():
            is_stack = name.endswith(("blocks", "layers")) and isinstance(blocks, torch.nn.ModuleList)
            for place, block in enumerate(blocks if is_stack else []):
                handles.append(block.register_forward_pre_hook(lambda *_, at=(part, name, place): ran.append(at)))
    try:
        yield ran
    finally:
        for handle in handles:
            handle.remove()


def with_cache_dit(folder, call, separate, settings, encoder=True, second=None, prepare=lambda pipe: None):
    pipe = diffusers.DiffusionPipeline.from_pretrained(folder, dtype=torch.float32)
    pipe.set_progress_bar_config(disable=True)
    pipe.__class__ = type(type(pipe).__name__, (type(pipe),), {"__module__": type(pipe).__module__})  # it patches this
    settings = dict(settings)
    config = cache_dit.DBPruneConfig if settings.pop("cache_type", None) else cache_dit.DBCacheConfig
    taylor = settings.pop("enable_taylorseer", False) and cache_dit.TaylorSeerCalibratorConfig(
        taylorseer_order=settings.pop("taylorseer_order", 1), enable_encoder_calibrator=encoder
    )
    modifiers = second and [cache_dit.ParamsModifier(cache_config=config().reset(**changes)) for changes in second]
    with blocks_run(pipe) as ran:
        cache_dit.enable_cache(
            pipe,
            cache_config=config(enable_separate_cfg=separate, **settings),
            calibrator_config=taylor or None,
            params_modifiers=modifiers,
        )
        prepare(pipe)
        return stock(pipe, 0, **call), ran


def assert_matches(engine, call, oracle, **cache):
    expected, expected_blocks = oracle
    with blocks_run(engine._model.pipeline) as ran:
        result = engine.generate(seed=0, diffusers_kwargs=call, **cache)
    assert ran == expected_blocks
    assert len(ran) == result.metrics["blocks_computed"] < result.metrics["blocks_total"]
    assert psnr(arrays(result)[0], expected[0], peak=1 if result.kind == "sound" else 255) > 70


@pytest.mark.parametrize(
    "settings",
    [
        {},
        dict(residual_diff_threshold=0.12, max_warmup_steps=1, max_continuous_cached_steps=-1),
        dict(Fn_compute_blocks=5, Bn_compute_blocks=3, residual_diff_threshold=0.3),
        dict(max_cached_steps=3),
        dict(max_warmup_steps=6, warmup_interval=2),
        dict(max_accumulated_residual_diff_threshold=0.5),
        dict(enable_taylorseer=True),
        dict(enable_taylorseer=True, taylorseer_order=3, **ALWAYS),
        dict(steps_computation_mask=[1, 1, 0, 0, 1, 0, 0, 0, 0, 1, 0, 0, 0, 1]),
        dict(steps_computation_mask=[1, 1, 0, 0, 1, 0, 0, 0, 0, 1], steps_computation_policy="static"),
        dict(force_refresh_step_hint=8, enable_taylorseer=True, **ALWAYS),
        dict(force_refresh_step_hint=7, force_refresh_step_policy="repeat", **ALWAYS),
        dict(cache_type="DBPrune", residual_diff_threshold=0.15, max_warmup_steps=2, Bn_compute_blocks=1),
        dict(cache_type="DBPrune", enable_taylorseer=True, max_cached_steps=5),
        dict(cache_type="DBPrune", non_prune_block_ids=[3, 4, 99]),
    ],
    ids=json.dumps,
)
@pytest.mark.filterwarnings("ignore:steps_computation_mask")
def test_settings_match_cache_dit_on_trained_weights(settings, demo, folder):
    call = STANDARD_CALL | dict(prompt=PROMPT, num_inference_steps=14, height=32, width=32)
    oracle = with_cache_dit(folder("demo"), call, True, SERVERS | settings)
    assert_matches(demo, call, oracle, cache_backend="cache-dit", cache_config=settings)


@pytest.mark.parametrize("settings", [dict(residual_diff_threshold=0.4), ALWAYS], ids=json.dumps)
def test_with_the_forecast_it_works_inside_the_computed_steps(settings, demo, folder):
    """The oracle is cache-dit, in a transformer that computes every second step and extrapolates the others."""

    def skip_odd_steps(pipe):
        forecast_in(pipe, range(0, 20, 2), STANDARD_CALL["true_cfg_scale"])

    call = STANDARD_CALL | dict(prompt=PROMPT, num_inference_steps=20, height=32, width=32)
    warmup = dict(max_warmup_steps=2)  # cache-dit sees only the computed steps, of which two are in our first four
    oracle = with_cache_dit(folder("demo"), call, True, SERVERS | settings | warmup, prepare=skip_odd_steps)
    assert_matches(demo, call, oracle, speedup=2, cache_config=settings | dict(max_warmup_steps=4))
    assert len(oracle[1]) < demo.generate(seed=0, speedup=2, **call).metrics["blocks_computed"]


@pytest.mark.parametrize("nested", [True, False])
def test_cache_dits_yaml_has_its_own_defaults(nested, demo, folder, tmp_path):
    settings = dict(enable_taylorseer=True, residual_diff_threshold=0.3)
    told = settings | dict(enable_separate_cfg=True, num_inference_steps=14)
    (tmp_path / "c.yaml").write_text(yaml.dump({"cache_config": told} if nested else told), "utf-16")
    call = STANDARD_CALL | dict(prompt=PROMPT, num_inference_steps=14, height=32, width=32)
    oracle = with_cache_dit(folder("demo"), call, True, settings, encoder=False)
    assert_matches(demo, call, oracle, cache_dit_config=tmp_path / "c.yaml")


def test_the_yaml_can_extrapolate_the_text_too(demo, folder):
    settings = SERVERS | dict(enable_taylorseer=True, Bn_compute_blocks=2)  # only the last blocks read the text again
    told = settings | dict(enable_encoder_taylorseer=True, taylorseer_cache_type="residual")
    call = STANDARD_CALL | dict(prompt=PROMPT, num_inference_steps=14, height=32, width=32)
    assert_matches(demo, call, with_cache_dit(folder("demo"), call, True, settings), cache_dit_config=told)
    with_text, without = (demo.generate(seed=0, cache_dit_config=each, **call) for each in (told, settings))
    assert not np.array_equal(with_text.images[0], without.images[0])


def test_the_dynamic_prune_threshold_matches_cache_dit(demo, folder):
    fixed = SERVERS | dict(cache_type="DBPrune", residual_diff_threshold=0.06, max_warmup_steps=2)
    dynamic = fixed | dict(enable_dynamic_prune_threshold=True)
    call = dict(prompt=PROMPT, max_sequence_length=8, true_cfg_scale=1.0, num_inference_steps=20, height=32, width=32)
    oracle = with_cache_dit(folder("demo"), call, False, dynamic)
    assert_matches(demo, call, oracle, cache_config=dynamic)
    assert len(oracle[1]) < demo.generate(seed=0, cache_config=fixed, **call).metrics["blocks_computed"]


def test_settings_for_a_missing_second_transformer_warn(engine):
    with pytest.warns(ImpastoWarning, match="secondary: this model has one transformer"):
        engine("flux").generate(**tiny.CALLS["flux"], cache_config={"secondary": {"max_warmup_steps": 1}})


def test_keys_that_are_idle_in_cache_dit_are_idle_here():
    plain = dict(Fn_compute_blocks=1, enable_taylorseer=False)
    idle = dict(taylorseer_cache_type="hidden_states", enable_dmd=False, dmd_history=4, enable_encoder_foca=True)
    assert cache_dit.load_configs(plain | idle) == cache_dit.load_configs(plain)
    ours = [block_config(Request(cache_dit_config=read_cache_file(each)), {}, {}) for each in (plain | idle, plain)]
    assert ours[0] == ours[1] is not None


@pytest.mark.parametrize(
    ("family", "separate"),
    [
        ("flux", False),
        ("flux2", False),
        ("flux2klein", True),
        ("sd3", False),
        ("wan21", True),
        ("wan22-ti2v", True),
        ("longcat", True),
        ("glm", True),
        ("wan22-ti2v-i2v", True),
        ("qwenimage", True),
        ("ernie", False),
        ("stableaudio", False),
    ],
)
@pytest.mark.long
def test_families_match_cache_dit(family, separate, engine, folder):
    call = tiny.CALLS[family] | dict(num_inference_steps=12)
    settings = dict(residual_diff_threshold=0.9, enable_taylorseer=family != "sd3")  # cache-dit's fails there
    defaults = SERVERS | ({"Fn_compute_blocks": 2} if family == "flux2klein" else {})
    oracle = with_cache_dit(folder(family), call, separate, defaults | settings)
    assert_matches(engine(family), call, oracle, cache_config=settings)


def test_two_transformers_each_have_their_own_count_and_mask(engine, folder):
    call = tiny.CALLS["wan22"] | dict(num_inference_steps=30)
    scheduler = diffusers.UniPCMultistepScheduler.from_pretrained(folder("wan22") / "scheduler")
    scheduler.set_timesteps(30)
    high = int((scheduler.timesteps >= 875).sum())
    masks = [
        dict(steps_computation_mask=cache_dit.steps_mask(mask_policy="fast", total_steps=n)) for n in (high, 30 - high)
    ]
    masks[1] |= dict(max_warmup_steps=2, max_cached_steps=20)
    oracle = with_cache_dit(folder("wan22"), call, True, SERVERS | dict(residual_diff_threshold=0.9), second=masks)
    assert_matches(engine("wan22"), call, oracle, cache_config=dict(scm_preset="fast", residual_diff_threshold=0.9))


def test_the_second_transformers_settings(engine):
    def skipped(**settings):
        call = tiny.CALLS["wan22"] | dict(num_inference_steps=20)
        config = dict(residual_diff_threshold=1, max_continuous_cached_steps=-1, **settings)
        return engine("wan22").generate(cache_config=config, **call).metrics["steps_skipped"][0]

    assert skipped() == [4, 5, 6, *range(9, 20)]  # the second takes over at step 7
    assert skipped(max_warmup_steps=5) == [5, 6, *range(12, 20)]
    bins = dict(scm_compute_bins=[11], scm_cache_bins=[2])
    assert skipped(steps_computation_mask=[1] * 7, secondary=bins) == [18, 19]
    assert skipped(secondary={"max_cached_steps": 1}) == [4, 5, 6, 9]


@pytest.mark.parametrize("family", TRANSFORMERS)
@pytest.mark.long
def test_every_family_skips_blocks_and_threshold_zero_is_no_cache(family, engine):
    model = engine(family)
    call = dict(seed=0, diffusers_kwargs=tiny.ALL_CALLS[family] | dict(num_inference_steps=10))
    plain = model.generate(**call)
    with blocks_run(model._model.pipeline) as ran:
        cached = model.generate(cache_config=ALWAYS, **call)
    assert len(ran) == cached.metrics["blocks_computed"] <= 0.8 * plain.metrics["blocks_computed"]
    assert not cached.warnings
    for ours, full in zip(arrays(cached), arrays(plain), strict=True):
        assert psnr(ours, full, peak=np.abs(full).max().item()) > 20
    assert same(arrays(model.generate(cache_config=dict(residual_diff_threshold=0), **call)), arrays(plain))


@pytest.mark.parametrize(
    ("family", "extra"),
    [
        ("ltx2", {}),
        ("sd3", dict(skip_guidance_layers=[1], skip_layer_guidance_start=0.2, skip_layer_guidance_stop=0.7)),
    ],
)
def test_no_branch_gets_anothers_residual(family, extra, engine):
    """Once inputs stop changing, the right residual reproduces a call exactly, and another branch's does not."""
    model = engine(family)
    transformer, first, errors = model._model.pipeline.transformer, {}, []

    def branch(kwargs):
        switches = ("isolate_modalities", "spatio_temporal_guidance_blocks", "skip_layers")
        return str([len(kwargs["hidden_states"]), *map(kwargs.get, switches)])

    def freeze(module, args, kwargs):
        return args, first.setdefault(branch(kwargs), [kwargs])[0]

    def compare(module, args, kwargs, output):
        seen = first[branch(kwargs)]
        seen.append(output)
        errors.extend((a - b).abs().max() for a, b in zip(seen[1], output, strict=True))

    call = tiny.CALLS[family] | extra | dict(num_inference_steps=9)
    with (
        transformer.register_forward_pre_hook(freeze, with_kwargs=True),
        transformer.register_forward_hook(compare, with_kwargs=True),
    ):
        metrics = model.generate(cache_config=ALWAYS, diffusers_kwargs=call).metrics
    assert len(first) == (3 if family == "ltx2" else 2)
    assert metrics["steps_skipped"][0] and max(errors) < 1e-4


@pytest.mark.parametrize("name", ["slow", "medium", "fast", "ultra"])
def test_named_masks_are_cache_dits(name):
    for steps in sorted(set(range(1, 130)) - {1, 2, 3, 5, 7}):
        assert named_mask(name, steps) == cache_dit.steps_mask(mask_policy=name, total_steps=steps), steps


@pytest.mark.parametrize("steps", range(1, 10))
def test_masks_work_on_short_runs(steps, engine):
    config = dict(scm_steps_mask_policy="ultra", scm_steps_policy="static")
    skipped = engine("flux").generate(cache_config=config, **tiny.CALLS["flux"] | dict(num_inference_steps=steps))
    assert skipped.metrics["steps_skipped"] == [[i for i, bit in enumerate(named_mask("ultra", steps)) if not bit]]
    assert bool(skipped.metrics["steps_skipped"][0]) == (steps > 3)
    pair = engine("wan22").generate(cache_config=config, **tiny.CALLS["wan22"] | dict(num_inference_steps=steps))
    assert steps - 1 not in pair.metrics["steps_skipped"][0]


def test_a_static_mask_that_runs_out_warns(engine):
    config = dict(steps_computation_mask=[1, 1, 0], steps_computation_policy="static")
    with pytest.warns(ImpastoWarning, match="shorter than the run"):
        engine("flux").generate(cache_config=config, **tiny.CALLS["flux"])


def test_concurrent_jobs_have_their_own_cache(engine):
    model = engine("wan22")
    requests = [
        tiny.CALLS["wan22"] | dict(seed=i, num_inference_steps=8 + i, cache_config=ALWAYS if i % 3 else None)
        for i in range(6)
    ]
    together = [job.result() for job in [model.submit(**request) for request in requests]]
    assert all(close(arrays(a), arrays(model.generate(**r))) for a, r in zip(together, requests, strict=True))


def test_the_request_overrides_the_engine(folder):
    options = [{}, dict(cache_backend="cache_dit"), dict(cache_backend="none"), dict(speedup=2)]
    call = tiny.CALLS["flux"] | dict(num_inference_steps=16)
    with Engine.from_pretrained(folder("flux"), cache_config=ALWAYS, device="cpu") as model:
        skipped = [model.generate(**call, **option).metrics["steps_skipped"][0] for option in options]
    cached = [2, 3, 5, 6, 8, 9, 11, 12, 14, 15]
    assert skipped == [cached, cached, [], list(range(1, 16, 2))]


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("sd", dict(cache_backend="cache_dit"), "no stack of transformer blocks.*--speedup"),
        ("flux", dict(cache_backend="tea_cache"), "cache_backend: "),
        ("flux", dict(cache_config={"residual_diff_treshold": 1}), "did you mean residual_diff_threshold"),
        ("flux", dict(cache_config={"Fn_compute_blocks": 0}), "cache_config: Fn_compute_blocks: "),
        ("flux", dict(cache_config={"Fn_compute_blocks": 6, "Bn_compute_blocks": 2}), "none of 8 blocks"),
        ("flux", dict(cache_config={"scm_preset": "quick"}), "'slow', 'medium', 'fast' or 'ultra'"),
        ("flux", dict(cache_config={"scm_compute_bins": [1]}), "give both"),
        ("flux", dict(cache_config={}, cache_backend="none"), "would do nothing"),
        ("flux", dict(cache_dit_config={"cache_config": {}, "rel_l1_thresh": 1}), "rel_l1_thresh"),
        ("flux", dict(cache_dit_config={"enable_dmd": True}), "enable_dmd: is not supported; use enable_taylorseer"),
    ],
)
def test_refused(family, options, message, engine):
    with pytest.raises(RequestError, match=message):
        engine(family).generate(**tiny.CALLS[family], **options)


def test_from_the_command_line_and_again_from_the_image(cli):
    Path("c.yaml").write_text(yaml.dump({"cache_config": ALWAYS | {"Fn_compute_blocks": 1}}))
    flags = [*GENERATE, "--prompt", PROMPT, "--num-inference-steps", 5]
    assert "100 of 160 blocks" in cli(*flags, "--cache-dit-config", "c.yaml", "--output-file-path", "a.png").err
    Path("c.yaml").unlink()
    assert "100 of 160 blocks" in cli("generate", "--config", "a.png", "--output-file-path", "b.png").err
    assert np.array_equal(Image.open("a.png"), Image.open("b.png"))
    assert "100 of 160 blocks" in cli(*flags, "--cache-backend", "cache_dit", "--cache-config", json.dumps(ALWAYS)).err
    assert "--cache-config: Fn: no such option" in error_line(cli(*flags, "--cache-config", '{"Fn": 1}'))


def test_the_yamls_other_sections_are_load_options(folder, engine):
    sections = {"attention_backend": "native", "quantize_config": {"quant_type": "int8_weight_only"}}
    data = sections | {"cache_config": {"Fn_compute_blocks": 1}, "parallelism_config": {"ulysses_size": 1}}
    with Engine.from_pretrained(folder("flux"), cache_dit_config=data, device="cpu") as model:
        record = model.generate(**tiny.CALLS["flux"]).model
        with pytest.raises(RequestError, match="sets quantization"):
            model.submit(cache_dit_config={"quantize_config": {"quant_type": "float8_weight_only"}}, prompt="a")
    assert (record["quantization"], record["attention_backend"]) == ("int8", "native")
    with pytest.raises(RequestError, match="sets quantization, a load option"):
        engine("flux").submit(cache_dit_config=data, **tiny.CALLS["flux"])
    with pytest.raises(RequestError, match=r"parallelism_config\.backend: is not supported"):
        Engine.from_pretrained(folder("flux"), cache_dit_config={"parallelism_config": {"backend": "other"}})

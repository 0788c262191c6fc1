"""CFG truncation, against stock diffusers with hooks that are told where each family's conditional branch is."""

import itertools

import diffusers
import pytest
import torch

from impasto import Engine, Preview, RequestError
from impasto.accelerators.forecast.plan import Plan, Weights

import tiny
from batch_times import assume_large_batches_pay
from helpers import PROMPT, STANDARD_CALL, arrays, close, same, stock, together, watching
from loading import load, made, own_pipeline

pytestmark = pytest.mark.filterwarnings("ignore::impasto.ImpastoWarning")

CALL = STANDARD_CALL | dict(prompt=PROMPT, num_inference_steps=10, height=32, width=32)


def after(share):
    return dict(accelerators={"cfg_truncation": {"after": share}})


def truncated_stock(path, call, first_late, calls=2, row=0):
    """Run stock with `calls` calls a step, of which the first has the conditional branch in `row`."""
    pipe, numbers, seen = own_pipeline(path), itertools.count(), {}

    def replace_branches(module, args, output):
        step, position = divmod(next(numbers), calls)
        takes_lists = type(output[0]) is list
        seen[step, position] = [torch.stack(output[0])] if takes_lists else output
        if step < first_late:
            return output
        last, timesteps = first_late - 1, pipe.scheduler.timesteps
        fade = (float(timesteps[step]) / float(timesteps[last])) ** 2
        streams = zip(seen[step, 0], seen[last, position], seen[last, 0], strict=True)
        derived = [now[row] + fade * (then - conditional[row]) for now, then, conditional in streams]
        return (list(derived[0]),) if takes_lists else tuple(derived)

    (getattr(pipe, "unet", None) or pipe.transformer).register_forward_hook(replace_branches)
    return stock(pipe, 1, **call)


def cut(result):
    return result.metrics["blocks_total"] / result.metrics["blocks_computed"]


def plan_for(engine, **fields):
    target = engine.processor.target(engine.processor.admit(CALL))
    return Plan(fitted_for=target, steps=10, first_loop=10, **fields)


@pytest.mark.parametrize(
    ("family", "extra", "calls", "row", "rows"),
    [
        ("flux", dict(true_cfg_scale=3.0, negative_prompt="blurred"), 2, 0, 1),
        ("wan21", {}, 2, 0, 1),
        ("qwenimage", dict(true_cfg_scale=40.0), 2, 0, 1),  # it rescales each token
        pytest.param("qwenimage-edit", {}, 2, 0, 1, marks=pytest.mark.long),  # it crops the output
        ("ltx2", {}, 3, 1, 2),  # a CFG batch and two more calls, each with video and audio
        ("sd", dict(guidance_scale=100.0, guidance_rescale=0.7), 1, 1, 2),
        ("sdxl", {}, 1, 1, 2),
        ("sd3", {}, 1, 1, 2),
        ("zimage", {}, 1, 0, 2),  # its rows are lists, and it negates the guided output
    ],
)
def test_late_steps_compute_only_the_conditional_branch(family, extra, calls, row, rows, engine, folder):
    call, loaded = tiny.CALLS[family] | extra, engine(family)
    loaded.generate(seed=2, diffusers_kwargs=call, **after(0.5))  # it has the trial
    with watching(loaded) as forwards:
        result = loaded.generate(seed=1, diffusers_kwargs=call, **after(0.5))
    expected = truncated_stock(folder(family), call, 2, calls, row)
    assert close(arrays(result), expected)
    assert not close(arrays(loaded.generate(seed=1, diffusers_kwargs=call)), expected)
    assert len(forwards) == result.metrics["denoiser_calls_computed"] == 2 * calls + 2
    if family != "zimage":
        assert [len(forward["encoder_hidden_states"]) for forward in forwards[-2:]] == [1, 1]
    assert cut(result) == pytest.approx(4 * calls / (2 * calls + 2 / rows))
    assert result.metrics["steps_skipped"] == [[2, 3]] and type(result.metrics["blocks_computed"]) is int
    assert not [text for text in result.warnings if "cfg_truncation" in text]


@pytest.mark.parametrize(("share", "first_late"), [(0, 1), (0.3, 3), (0.61, 7)])
def test_the_share_is_rounded_up_and_the_first_step_is_guided(share, first_late, demo, folder):
    result = demo.generate(seed=1, **CALL, **after(share))
    assert close(arrays(result), truncated_stock(folder("demo"), CALL, first_late))
    assert result.metrics["steps_skipped"] == [list(range(first_late, 10))]


def test_a_second_transformer_measures_its_own_gap(engine):
    with watching(engine("wan22")) as forwards:
        result = engine("wan22").generate(seed=1, diffusers_kwargs=tiny.CALLS["wan22"], **after(0))
    assert len(forwards) == 6 and result.metrics["steps_skipped"] == [[1, 3]]


@pytest.fixture
def conditional_last(monkeypatch):
    """Make the guider order its calls the other way. The list holds changes to the conditional call's text."""
    guider, changes = diffusers.ClassifierFreeGuidance, []
    prepare = guider.prepare_inputs_from_block_state

    def reverse(self, *args):
        batches = prepare(self, *args)
        for change in changes:
            batches[0].encoder_hidden_states = change(batches[0].encoder_hidden_states, self._step)
        return batches[::-1]

    return lambda *given: (changes.extend(given), monkeypatch.setattr(guider, prepare.__name__, reverse))


def test_the_conditional_call_may_come_last(engine, conditional_last):
    family, runs = "wan21-modular", []
    for prepare in (lambda: None, conditional_last):
        prepare()
        with watching(engine(family)) as forwards:
            output = made(engine(family), family, **after(0.5))
        runs.append((output, [forward["encoder_hidden_states"] for forward in forwards]))
    (usual, texts), (swapped, swapped_texts) = runs
    assert same(usual, swapped) and not torch.equal(texts[0], texts[1])
    assert torch.equal(torch.stack(swapped_texts), torch.stack([texts[i] for i in (1, 0, 1, 0, 0, 0)]))


def test_a_conditional_call_that_was_predicted_wrongly_is_computed_and_reported(engine, conditional_last):
    conditional_last(lambda text, step: text * (1 + step))
    result = engine("wan21-modular").generate(diffusers_kwargs=tiny.ALL_CALLS["wan21-modular"], **after(0.5))
    assert result.metrics["denoiser_calls_computed"] == 8
    assert any(text.startswith("cfg_truncation: the conditional call comes after") for text in result.warnings)


@pytest.mark.parametrize(
    ("family", "share", "reason"),
    [
        ("flux", 0.5, "this request has no CFG"),
        ("ddpm", 0.5, "this request has no CFG"),
        ("sd-pag", 0.5, "this denoiser cannot compute one branch"),
        ("wan21", 1, "no step was computed after"),
    ],
)
def test_where_it_cannot_act_it_warns_and_changes_nothing(family, share, reason, engine):
    result = engine(family).generate(seed=1, diffusers_kwargs=tiny.CALLS[family], **after(share))
    assert same(arrays(result), made(engine(family), family)) and cut(result) == 1
    assert any(text.startswith(f"cfg_truncation: {reason}") for text in result.warnings)


def test_rows_that_depend_on_each_other_are_not_cut(folder):
    with load(folder("sd3")) as engine:
        engine._model.denoisers[0].proj_out.register_forward_hook(lambda layer, args, out: out + out.mean(0))
        result = engine.generate(seed=1, **tiny.CALLS["sd3"], **after(0.5))
        assert same(arrays(result), made(engine, "sd3"))
    assert any(text.startswith("cfg_truncation: this denoiser cannot") for text in result.warnings)


@pytest.mark.parametrize("settings", [{"after": 1.5}, {"after": -0.1}, {"after": "late"}, {"before": 0.5}], ids=str)
def test_bad_settings_are_refused_by_name(settings, demo):
    with pytest.raises(RequestError, match=f"accelerators: cfg_truncation: {next(iter(settings))}"):
        demo.submit(**CALL, accelerators={"cfg_truncation": settings})


def test_with_a_speedup_only_the_computed_late_steps_are_truncated(demo):
    call = CALL | dict(seed=1, num_inference_steps=30, speedup=2)
    computed = set(range(30)) - set(demo.generate(**call).metrics["steps_skipped"][0])
    result = demo.generate(**call, **after(0.5))
    assert result.metrics["denoiser_calls_computed"] == sum(1 if step >= 15 else 2 for step in computed) < 30
    assert not result.warnings


def test_under_a_plan_it_finds_the_branch_though_the_weights_replace_the_guided_output(demo):
    # The guided output plus 1.5 times its gap to the first branch is, at a scale of 3, the unconditional branch.
    unconditional = Weights(outputs=[1, 0], latents=[0, 0, 0], branches=[[1.5], [0]])
    weights = [[unconditional if step == 3 else None] for step in range(10)]
    plan = plan_for(demo, computed=[0, 3, 6, 8], weights=weights, **after(0.5))
    with watching(demo) as forwards:
        result = demo.generate(seed=1, cache_plan=plan, **CALL)
    texts = [forward["encoder_hidden_states"] for forward in forwards]
    assert [torch.equal(text, texts[0]) for text in texts] == [True, False, True, False, True, True]
    assert not [text for text in result.warnings if "cfg_truncation" in text or "unfitted" in text]


def test_a_plans_weights_for_cfg_gaps_apply_to_the_derived_branch(demo, folder):
    # The guided output plus its gap to the first branch is the conditional output, so the late steps have no CFG.
    conditional = Weights(outputs=[1, 0], latents=[0, 0, 0], branches=[[1], [0]])
    weights = [[conditional if step >= 5 else None] for step in range(10)]
    result = demo.generate(
        seed=1, cache_plan=plan_for(demo, computed=list(range(10)), weights=weights, **after(0.5)), **CALL
    )
    pipe, outputs = own_pipeline(folder("demo")), []

    def repeat_conditional(module, args, output):
        step, branch = divmod(len(outputs), 2)
        outputs.append(output)
        return outputs[-2] if branch and step >= 5 else output

    pipe.transformer.register_forward_hook(repeat_conditional)
    assert close(arrays(result), stock(pipe, 1, **CALL)) and result.metrics["denoiser_calls_computed"] == 15


@pytest.mark.parametrize(("family", "blocks"), [("wan21", 2 * 4 + 2 * 1 + 1 + 1), ("sd3", 4 + 1 + (4 + 1) / 2)])
def test_the_block_cache_works_inside_the_conditional_call(family, blocks, engine):
    cache = dict(steps_computation_mask=[1, 0, 0, 0], steps_computation_policy="static")
    result = engine(family).generate(diffusers_kwargs=tiny.CALLS[family], cache_config=cache, **after(0.5))
    assert result.metrics["blocks_computed"] == round(blocks)


@pytest.mark.parametrize("family", ["wan21", "sd3"])
def test_runs_share_batches_whatever_their_settings(family, folder, monkeypatch):
    assume_large_batches_pay(monkeypatch)
    requests = [tiny.CALLS[family] | dict(seed=seed) | after(share) for seed, share in enumerate((0.25, 0.25, 0.75))]
    with load(folder(family)) as engine:
        results = [job.result() for job in together(engine, requests)]
        assert max(engine.stats()["batch_sizes"]) == 3
        for request, result in zip(requests, results, strict=True):
            alone = engine.generate(**request)
            assert close(arrays(result), arrays(alone)) and cut(result) == cut(alone) > 1


def test_previews_go_on_at_the_late_steps_and_change_nothing(engine):
    request = tiny.CALLS["sd3"] | dict(seed=1) | after(0)
    events = []
    result = engine("sd3").submit(previews=3, listener=events.append, **request).result()
    assert sum(isinstance(event, Preview) for event in events) == 3
    assert same(arrays(result), arrays(engine("sd3").generate(**request)))


def test_a_users_accelerator_of_this_name_replaces_it(tmp_path):
    (tmp_path / "mine.py").write_text(
        "from impasto.accelerators import Accelerator\n"
        "class Mine(Accelerator):\n"
        "    name = 'cfg_truncation'\n"
        "    def warnings(self, steps): return ['mine ran']\n"
    )
    with load("demo", accelerator_path=tmp_path / "mine.py") as engine:
        result = engine.generate(accelerators={"cfg_truncation": {}}, **CALL)
    assert result.warnings == ["mine ran"] and cut(result) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["wan21", "sd3"])
def test_on_the_device_and_in_half_precision_it_finds_the_same_branch(family, device, folder, engine):
    with (
        Engine.from_pretrained(folder(family), device=device, dit_precision="bf16") as ours,
        watching(ours) as forwards,
    ):
        result = ours.generate(seed=1, **tiny.CALLS[family], **after(0.5))
    first, last = (forwards[index]["encoder_hidden_states"] for index in (0, -1))
    assert torch.equal(last, first[-1:]) and cut(result) == 4 / 3

"""What a tuning costs, and what it keeps on the disk."""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from impasto import Engine, OutputError, Plan, RequestError
from impasto.engine.open_model import open_model
from impasto.tune.metrics import SSIM
from impasto.tune.store import Store

import tiny

PROMPTS = ["a fox", "two boats", "a tree"]
CALL = dict(height=32, width=32, max_sequence_length=8, num_inference_steps=10)
SMALL = CALL | dict(num_outputs_per_prompt=1, techniques=["forecast", "fewer-steps"])


class Rows:
    """Counts the rows that a denoiser computes, by a hook of its own."""

    def __init__(self, engine):
        self.count = 0
        engine._model.denoisers[0].register_forward_pre_hook(self._add, with_kwargs=True)

    def _add(self, module, args, kwargs):
        self.count += len(kwargs["hidden_states"])

    def taken(self):
        count, self.count = self.count, 0
        return count


@pytest.fixture
def counted(folder):
    with Engine.from_pretrained(folder("flux"), device="cpu") as engine:
        yield engine, Rows(engine)


def stored():
    return [path for path in Path(os.environ["IMPASTO_CACHE_DIR"], "tune").rglob("[!.]*") if path.is_file()]


@pytest.mark.long
@pytest.mark.parametrize(
    ("steps", "goal"), [(20, dict(speedup=5)), (10, dict(speedup=1.5)), (20, dict(min_psnr=55)), (4, dict(min_psnr=25))]
)
def test_a_default_tuning_computes_at_most_sixty_full_runs(steps, goal, counted, assumed_times):
    engine, rows = counted
    techniques = ["forecast", "fewer-steps", "block-cache", "cfg-truncation"]  # int8 runs on another engine
    engine.tune(PROMPTS, **CALL | dict(num_inference_steps=steps), techniques=techniques, **goal)
    assert 15 < rows.taken() / steps <= 60


@pytest.mark.long
def test_a_floor_that_only_the_most_faithful_plan_reaches_is_not_refused(demo, assumed_times):
    """On a trained model, fidelity rises more slowly than the first guesses predict, and they use up the budget."""
    prompts = (Path(__file__).parents[2] / "examples/prompts.txt").read_text().splitlines()
    techniques = ["forecast", "fewer-steps", "block-cache", "cfg-truncation"]
    plan = demo.tune(prompts, min_psnr=40, num_inference_steps=8, techniques=techniques)
    assert plan.score.mean_psnr >= 40 and plan.score.cut > 1


def test_the_same_goal_runs_nothing_again_and_another_reuses_the_full_runs(counted, assumed_times):
    engine, rows = counted
    first = engine.tune(PROMPTS, speedup=5, **SMALL)
    rows.taken()
    assert engine.tune(PROMPTS, speedup=5, **SMALL) == first and rows.taken() == 0
    engine.tune(PROMPTS, speedup=5, metric="ssim", **SMALL | dict(techniques="fewer-steps"))
    assert rows.taken() == 2 * 2  # two validation runs of two steps


def test_a_damaged_result_is_made_again(counted, assumed_times):
    engine, _ = counted
    first = engine.tune(PROMPTS, speedup=5, **SMALL | dict(techniques="forecast"))
    for file in stored():
        file.write_bytes(file.read_bytes()[:-9])
    assert engine.tune(PROMPTS, speedup=5, **SMALL | dict(techniques="forecast")).weights == first.weights


def test_a_changed_image_or_decoder_is_not_taken_for_the_stored_one(folder, tmp_path, assumed_times):
    model, image = shutil.copytree(folder("flux"), tmp_path / "model"), tmp_path / "in.png"

    def rows_computed():
        with Engine.from_pretrained(model, device="cpu") as engine:
            rows = Rows(engine)
            engine.tune(PROMPTS, speedup=2, image_path=image, strength=1, **SMALL | dict(techniques="fewer-steps"))
        return rows.taken()

    tiny.GRADIENT.save(image)
    fresh = rows_computed()
    assert fresh > rows_computed() == 0
    tiny.GRADIENT.rotate(90).save(image)
    assert rows_computed() == fresh
    with Engine.from_pretrained(model, device="cpu") as engine, torch.no_grad():
        vae = engine._model.pipeline.vae
        vae.decoder.conv_out.weight *= 2
        vae.save_pretrained(tmp_path / "vae")
    shutil.rmtree(model / "vae")
    (tmp_path / "vae").rename(model / "vae")
    assert rows_computed() == fresh


def test_all_else_that_changes_the_outputs_starts_afresh(folder, tmp_path):
    model = shutil.copytree(folder("flux"), tmp_path / "model")
    vae = shutil.copy(model / "vae/diffusion_pytorch_model.safetensors", tmp_path / "vae.safetensors")

    def store(**chosen):
        processor = open_model(dict(model_path=model, device="cpu", vae_path=f"vae={vae}"))
        processor.checkpoint.options = processor.checkpoint.options.model_copy(update=chosen)  # as auto_offload does
        return Store(processor).folder

    folders = [store(), store(vae_tiling=True)]
    assert store() == folders[0]
    os.utime(vae, (0, 0))
    folders.append(store())
    index = model / "model_index.json"
    index.write_text(index.read_text().replace("{", '{"is_distilled": true,', 1))
    assert len({*folders, store()}) == 4


def test_a_stored_fit_is_not_described_by_an_earlier_tunings_rows(counted):
    for width in (48, 64):
        rows = [dict(prompt="a fox"), dict(prompt="a tree", width=width)]
        plan = counted[0].tune(requests=rows, speedup=5, **SMALL | dict(techniques="forecast"))
        assert [each["width"] for each in plan.fitted_for.others] == [width]


@pytest.mark.long
def test_a_killed_tuning_resumes(cli, folder):
    flags = ["tune", folder("flux"), "--device=cpu", "--speedup=5", "--techniques=forecast", "--prompt", *PROMPTS]
    flags += [f"--{name}={value}" for name, value in CALL.items()]
    with subprocess.Popen([sys.executable, "-m", "impasto", *map(str, flags)], stderr=subprocess.DEVNULL) as process:
        while len(stored()) < 8 and process.poll() is None:
            time.sleep(0.01)
        process.kill()
    before = {file: file.stat().st_mtime_ns for file in stored()}
    assert len(before) >= 8 and not Path("plan.json").exists()
    assert cli(*flags).status == 0 and Plan.load("plan.json").score.cut == 5
    # The kill may have come between an output and its measurement.
    assert sum(file.stat().st_mtime_ns != written for file, written in before.items()) <= 1


@pytest.fixture
def clock(counted, monkeypatch):
    """A clock that the denoiser advances by a minute for each full run. A test may add `other` seconds."""
    clock = SimpleNamespace(other=0)
    clock.monotonic = clock.perf_counter = lambda: 6.0 * counted[1].count + clock.other
    for module in ("budget", "tuner", "evaluate"):
        monkeypatch.setattr(f"impasto.tune.{module}.time", clock)

    def stages(run):
        run.stages, run.steps = dict(encode=0, denoise=6000 * run.counts["denoiser_calls_computed"], decode=0), [0] * 10

    monkeypatch.setattr("impasto.engine.metrics.RunMetrics.end_run", stages)
    return clock


def test_a_budget_in_minutes_is_kept_or_refused(counted, clock):
    engine, rows = counted
    options = CALL | dict(techniques=["forecast", "fewer-steps"])
    with pytest.raises(RequestError, match=r"budget_minutes: is too little\. A full run takes 60 s"):
        engine.tune(PROMPTS, speedup=2, budget_minutes=5, **options)
    with pytest.raises(RequestError, match="with the runs that the coverage needs"):
        engine.tune(PROMPTS, min_psnr=30, coverage=0.9, budget_minutes=40, **options)
    assert rows.taken() == 10
    for minutes in (20, 45):
        plan = engine.tune(PROMPTS, min_psnr=45, seed=minutes, budget_minutes=minutes, **options)
        assert minutes / 3 < rows.taken() / 10 <= minutes and plan.score.mean_psnr >= 45


def test_the_budget_that_a_refusal_names_pays_for_the_test_and_the_report(counted, clock, tmp_path):
    options = CALL | dict(min_psnr=41, coverage=0.7, techniques="fewer-steps", report=tmp_path / "report.html")
    with pytest.raises(RequestError, match="is too little") as refusal:
        counted[0].tune(PROMPTS, budget_minutes=1, **options)
    minutes, started = float(str(refusal.value).split()[-3]), clock.monotonic()
    plan = counted[0].tune(PROMPTS, budget_minutes=minutes, **options)
    assert plan.score.coverage and clock.monotonic() - started <= 60 * minutes


def test_a_budget_allows_for_a_slow_metric(counted, clock, monkeypatch):
    def slowly(*args):
        clock.other += 120
        return score(*args)

    score = SSIM.score
    monkeypatch.setattr(SSIM, "score", slowly)
    options = dict(metric="ssim", min_score=0.5, coverage=0.7, techniques="fewer-steps")
    counted[0].tune(PROMPTS, budget_minutes=80, **options, **CALL)
    assert clock.monotonic() <= 60 * 80


def test_the_time_is_estimated_before_the_long_work(cli, folder):
    flags = [f"--{name}={value}" for name, value in CALL.items()] + ["--num-outputs-per-prompt=1"]
    run = cli(
        "tune", folder("flux"), "--device=cpu", "--speedup=5", "--techniques=forecast", *flags, "--prompt", "a", "b"
    )
    assert run.err.index("so tuning will take up to about") < run.err.index("Full runs to fit on")
    assert os.environ["IMPASTO_CACHE_DIR"] in run.err


def test_a_disk_that_cannot_be_written_is_named(counted, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("IMPASTO_CACHE_DIR", str(tmp_path / "file"))
    with pytest.raises(OutputError, match="IMPASTO_CACHE_DIR"):
        counted[0].tune(PROMPTS, speedup=2, **SMALL)

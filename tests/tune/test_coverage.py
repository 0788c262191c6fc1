"""The claim that a share of the outputs reach a floor."""

import logging

import numpy as np
import pytest
from scipy.stats import binom

from impasto import Request, RequestError
from impasto.tune.coverage import CoverageTest
from impasto.tune.evaluate import Evaluator
from impasto.tune.goal import Goal
from impasto.tune.metrics import PSNR
from impasto.tune.samples import admit_rows, read_requests

from helpers import psnr

pytestmark = pytest.mark.usefixtures("assumed_times")

PROMPTS = ["a fox", "two boats", "a tree", "a hill", "a cat", "rain"]
CALL = dict(height=32, width=32, max_sequence_length=8, num_inference_steps=10)
OPTIONS = CALL | dict(coverage=0.7, confidence=0.8, num_outputs_per_prompt=2, techniques=["fewer-steps"])


@pytest.mark.parametrize(("coverage", "confidence", "misses"), [(0.9, 0.95, 1), (0.9, 0.95, 0), (0.99, 0.8, 3)])
def test_all_attempts_together_keep_the_confidence_with_no_run_to_spare(coverage, confidence, misses):
    tests = [CoverageTest.for_attempt(attempt, coverage, confidence, misses) for attempt in range(10)]
    assert sum(binom.cdf(misses, test.runs, 1 - coverage) for test in tests) <= 1 - confidence
    assert binom.cdf(misses, tests[0].runs - 1, 1 - coverage) > (1 - confidence) / 2


def test_a_coverage_judges_the_worst_outputs_and_not_the_mean():
    scores = [50.0] * 15 + [20.0]
    assert Goal(PSNR(), floor=30).level(scores) == pytest.approx(np.mean(scores))
    assert Goal(PSNR(), floor=30, coverage=0.9).level(scores) == 20


def test_a_failed_test_raises_the_mean_by_how_many_runs_missed():
    goal = Goal(PSNR(), floor=30, coverage=0.9)
    assert [goal.after_failure(40, share).target for share in (0.03, 0.1, 1)] == pytest.approx([43, 46, 49], abs=0.1)
    assert goal.after_failure(40, 0.1).level([50.0] * 15 + [18.0]) == 48


@pytest.fixture
def runs(monkeypatch):
    """The label, prompt and seed of every run that is scored or fitted on."""
    seen, score, trajectories = [], Evaluator.score, Evaluator.trajectories

    def note(label, samples):
        seen.extend((label, each.resolved.request.prompt, each.resolved.request.seed) for each in samples)

    monkeypatch.setattr(Evaluator, "score", lambda *args, **more: note(args[1], args[3]) or score(*args, **more))
    monkeypatch.setattr(Evaluator, "trajectories", lambda *args: note("Fitting", args[1]) or trajectories(*args))
    return seen


def having(runs, word):
    return {(prompt, seed) for label, prompt, seed in runs if label.startswith(word)}


def test_the_claim_rests_on_runs_that_neither_fitted_nor_chose(engine, runs, caplog):
    model = engine("flux")
    with caplog.at_level(logging.INFO, "impasto.tune"):
        plan = model.tune(PROMPTS, min_psnr=40, **OPTIONS | dict(techniques=["forecast", "fewer-steps"]))
    groups = [having(runs, word) for word in ("Fitting", "Scoring", "Testing")]
    for position in (0, 1):  # no prompt and no seed is in two groups
        sets = [{run[position] for run in group} for group in groups]
        assert all(sets) and sum(map(len, sets)) == len(set().union(*sets))

    def fidelity(prompt, seed):
        return psnr(*(model.generate(prompt, seed=seed, cache_plan=each, **CALL).images[0] for each in (plan, None)))

    scores, score = [fidelity(*run) for run in groups[2]], plan.score
    assert (score.samples, score.below) == (len(scores), sum(each < 40 for each in scores))
    assert score.worst == pytest.approx(min(scores), abs=0.3)
    assert binom.cdf(score.below, score.samples, 0.3) <= 0.2 and (score.coverage, score.confidence) == (0.7, 0.8)
    assert "At least 70% of its outputs for the 2 tested prompts reach 40.0 dB, with 80% confidence" in caplog.text
    assert f"since that takes a prompt for each test run; give {3 * score.samples} for that" in caplog.text


def test_the_claim_is_for_other_prompts_only_if_no_prompt_is_tested_twice(engine, runs, caplog):
    options = OPTIONS | dict(num_outputs_per_prompt=None, num_inference_steps=4, min_psnr=10)
    for count, is_general in ((33, False), (36, True)):
        caplog.clear(), runs.clear()
        with caplog.at_level(logging.INFO, "impasto.tune"):
            plan = engine("flux").tune([f"fox {k}" for k in range(count)], **options)
        assert (len(dict(having(runs, "Testing"))) == plan.score.samples) == is_general
        assert ("At least 70% of its outputs reach" in caplog.text) == is_general


def test_each_purpose_gets_a_fair_sample_of_an_ordered_file(engine):
    """The rows cycle through three sizes, and their prompts are sorted."""
    given = [dict(prompt=f"{k:03}", width=32 + 16 * (k % 3)) for k in range(180)]
    rows = admit_rows(engine("flux").processor, read_requests(Request(), given), has_test=True)
    for samples in (rows.fitting(12), rows.validation(16), rows.test(0, 54)):
        requests = [each.resolved.request for each in samples]
        assert {each.width for each in requests} == {32, 48, 64} and max(each.prompt for each in requests) > "120"


def failing_tests(monkeypatch, fails):
    """Make the test runs of the plans that `fails` picks score 10 dB, as prompts harder than the others would."""
    score = Evaluator.score

    def scoring(self, label, plan, *args, **more):
        runs = score(self, label, plan, *args, **more)
        is_failing = label.startswith("Testing") and fails(plan)
        return [run.model_copy(update={"score": 10}) for run in runs] if is_failing else runs

    monkeypatch.setattr(Evaluator, "score", scoring)


def test_after_a_failed_test_a_slower_plan_is_tested_on_new_runs(engine, runs, monkeypatch):
    tested = []
    failing_tests(monkeypatch, lambda plan: tested.append(plan.num_inference_steps) or tested[-1] == tested[0])
    plan = engine("flux").tune(PROMPTS, min_psnr=25, **OPTIONS)
    assert plan.num_inference_steps > tested[0]
    first, second = (having(runs, f"Testing simply {steps} ") for steps in (tested[0], plan.num_inference_steps))
    assert first and first.isdisjoint(second) and len(second) == plan.score.samples
    assert binom.cdf(2, len(second), 0.3) <= 0.2 / 4


def test_a_claim_that_no_plan_bears_out_is_refused(engine, monkeypatch, tmp_path):
    failing_tests(monkeypatch, lambda plan: True)
    with pytest.raises(RequestError, match=r"coverage: could not be established: .* test runs fell below the floor"):
        engine("flux").tune(PROMPTS, min_psnr=25, output=tmp_path / "plan.json", **OPTIONS)
    assert not (tmp_path / "plan.json").exists()

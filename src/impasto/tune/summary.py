"""Turns a finished search into its result: the scored plan, each technique's share, and what to tell the user."""

import functools
import math
import statistics
from collections.abc import Sequence
from dataclasses import replace

from impasto.accelerators.forecast.load_options import describe
from impasto.accelerators.forecast.plan import Score
from impasto.options import TECHNIQUES
from impasto.tune.claim import Claim
from impasto.tune.evaluate import Measurement
from impasto.tune.goal import Goal
from impasto.tune.results import Candidate, Example, Share, Tuning
from impasto.tune.samples import MAX_ROWS, Sample
from impasto.tune.search import Search
from impasto.tune.trials import Trial

_WORST_SHOWN = 4
EXAMPLES = _WORST_SHOWN + 1  # with a median one


def summarize(search: Search, chosen: Trial, claim: Claim | None, test_rows: int, with_examples: bool) -> Tuning:
    goal = search.goal
    runs, samples = (claim.runs, claim.samples) if claim else (chosen.runs, search.trials.validation)
    best = _candidate(goal, chosen, claim)
    plain = (claim.fallback and claim.fallback.trial) if claim else search.best(plain=True)
    fallback = _candidate(goal, plain, claim and claim.fallback) if plain and chosen.plan.load_options else None
    best = replace(best, plan=best.plan.model_copy(update={"fallback": fallback and fallback.plan}))
    steps = chosen.plan.fitted_for.num_inference_steps or search.trials.steps
    aim = f"{goal.speedup:g}x" if goal.speedup else f"{goal.metric.text(goal.floor or 0)} in {goal.metric.title}"
    unused = "no gain was found in any combination"
    return Tuning(
        title=f"{steps} steps at {aim}",
        metric=goal.metric,
        best=best,
        candidates=[_candidate(goal, trial, None) for trial in search.measured.values()],
        shares=_shares(search, chosen),
        examples=_examples(search, chosen, samples, runs) if with_examples else [],
        summary=[
            f"The plan is {best.label}. It ran {best.score.speed:.2f} times as fast as the full run, and it cuts the "
            f"denoiser's work by {best.score.cut:.2f}x.",
            *(_claim_sentences(goal, best.score, claim, test_rows) if claim else _mean_sentences(goal, best)),
            *(["The metric does not score the audio."] if runs[0].sample_rate and not goal.metric.scores_audio else []),
            *_loading_sentences(best, fallback),
        ],
        warnings=list(dict.fromkeys(warning for run in runs for warning in run.warnings)),
        not_used={name: unused for name in TECHNIQUES if name not in best.techniques}
        | {name: reason for name, reason in search.obstacles.items() if name not in best.techniques},
    )


def _candidate(goal: Goal, trial: Trial, claim: Claim | None) -> Candidate:
    runs = claim.runs if claim else trial.runs
    scores, psnrs = [run.score for run in runs], [run.psnr for run in runs]
    score = Score(
        samples=len(runs),
        cut=1 / trial.timing.work,
        speed=trial.timing.speed,
        mean_psnr=statistics.fmean(psnrs),
        worst_psnr=min(psnrs),
        metric=goal.metric.name,
        mean=statistics.fmean(scores),
        worst=min(scores),
        floor=goal.floor,
        below=None if goal.floor is None else sum(each < goal.floor for each in scores),
        coverage=goal.coverage if claim else None,
        confidence=goal.confidence if claim else None,
    )
    plan = trial.plan.model_copy(update={"score": score, "speedup": goal.speedup})
    return Candidate(plan, trial.stack.label, trial.stack.techniques, scores)


def _claim_sentences(goal: Goal, score: Score, claim: Claim, test_rows: int) -> list[str]:
    assert goal.coverage and goal.floor is not None and score.mean is not None and score.worst is not None
    metric = goal.metric
    # Runs of one prompt are alike, so they are a sample of its seeds, and not of other prompts.
    repeats_rows = 0 < test_rows < score.samples
    scope = f" for the {test_rows} tested {'prompt' if test_rows == 1 else 'prompts'}" if repeats_rows else ""
    sentences = [
        f"At least {100 * goal.coverage:g}% of its outputs{scope} reach {metric.text(goal.floor)}, with "
        f"{100 * goal.confidence:g}% confidence: {score.below} of {score.samples} test runs fell below. These runs had "
        "no part in fitting or choosing.",
        f"Their mean {metric.title} is {metric.text(score.mean)}, and the worst is {metric.text(score.worst)}.",
    ]
    if claim.attempt:
        plans = "One faster plan" if claim.attempt == 1 else f"{claim.attempt} faster plans"
        sentences.append(f"{plans} failed on other test runs first. The confidence takes that into account.")
    if repeats_rows:
        more = f"; give {3 * score.samples} for that" if 3 * score.samples <= MAX_ROWS else ""
        sentences.append(f"The claim does not cover other prompts, since that takes a prompt for each test run{more}.")
    elif test_rows:
        sentences.append("Each test run had its own prompt, so the claim holds for other prompts like yours.")
    return sentences


def _mean_sentences(goal: Goal, best: Candidate) -> list[str]:
    metric, scores = goal.metric, best.scores
    sentences = [
        f"Its mean {metric.title} is {metric.text(statistics.fmean(scores))}, and the worst is "
        f"{metric.text(min(scores))}, on {len(scores)} validation {'run' if len(scores) == 1 else 'runs'}.",
        "The validation runs were used to choose the plan, so expect a slightly lower mean on other prompts. Among "
        "many outputs, a few may be far below this worst one.",
    ]
    if goal.floor is not None:
        below = best.score.below or 0
        sentences.append(
            f"{below} of the {len(scores)} ({below / len(scores):.0%}) fell below {metric.text(goal.floor)}. The floor "
            "applies to the mean. To make most single outputs reach it, also give a coverage, such as 0.9."
        )
    return sentences


def _loading_sentences(best: Candidate, fallback: Candidate | None) -> list[str]:
    if not best.plan.load_options:
        return []
    otherwise = f"runs its fallback, {fallback.label}, at {fallback.score.speed:.2f}x" if fallback else "refuses it"
    return [
        f"It needs load options: {describe(best.plan.load_options)}. They are applied if the plan is given when the "
        f"model is loaded. An engine that is running without them {otherwise}."
    ]


def _shares(search: Search, chosen: Trial) -> list[Share]:
    """Divide the plan's measured speed and its error among its techniques, as they were measured one by one."""
    stack = chosen.stack
    error, timing = search.predictor(replace(search.goal, coverage=None)).base(stack.base, stack.count, stack.total)
    errors, gains = ([error], [timing.speed]) if stack.base else ([], [])
    for setting in stack.settings:
        effect, before = search.effects[setting], timing
        timing = timing.times(effect.factors)
        errors.append(effect.error)
        gains.append(timing.speed / before.speed)
    # The whole was measured too, and its difference from the product is spread over the parts.
    weights = [abs(math.log(gain)) + 1e-9 for gain in gains]
    rest = chosen.timing.speed / math.prod(gains)
    return [
        Share(technique, label, gain * rest ** (weight / sum(weights)), error / sum(errors))
        for technique, label, gain, weight, error in zip(
            stack.techniques, stack.labels, gains, weights, errors, strict=True
        )
    ]


def _examples(search: Search, chosen: Trial, samples: Sequence[Sample], runs: Sequence[Measurement]) -> list[Example]:
    order, output = sorted(range(len(runs)), key=lambda k: runs[k].score), search.trials.evaluator.output
    ranks = sorted({*range(min(_WORST_SHOWN, len(runs))), len(runs) // 2})
    examples = []
    for rank in ranks:
        sample, run = samples[order[rank]], runs[order[rank]]
        request = sample.resolved.request
        reference, planned = (functools.partial(output, plan, sample) for plan in (None, chosen.plan))
        prompt, seed = request.prompts[0], request.seed or 0
        examples.append(Example(prompt, seed, run.score, rank + 1, reference, planned, run.fps, run.sample_rate))
    return examples

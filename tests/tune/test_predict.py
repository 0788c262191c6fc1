"""Predicting stacks from those that were measured."""

import pytest

from impasto.tune.predict import Effect, Predictor, Timing
from impasto.tune.techniques import FEWER_STEPS, FORECAST, Setting, Stack

FULL = Timing(encode=0, denoise=0.8, decode=0.2)


def predictor(levels, effects=None):
    shares = {stack: stack.count / stack.total for stack in levels}
    measured = {stack: (levels[stack], Timing(0, 0.8 * share, 0.2, share)) for stack, share in shares.items()}
    return Predictor(FULL, measured, effects or {})


def test_errors_add_and_gains_multiply():
    int8, stack = Setting("int8", "int8", lambda plan: plan), Stack(FORECAST, 5, 20)
    known = predictor({stack: 30}, {int8: Effect(1e-3, Timing(1, 0.5, 1))})
    estimate = known.estimate(Stack(FORECAST, 5, 20, (int8,)))
    assert (estimate.level, estimate.speed, estimate.cut) == pytest.approx((26.99, 1 / 0.3, 4), abs=0.01)


def test_one_unlucky_trial_does_not_rule_out_the_forecast():
    known = predictor({Stack(FORECAST, 6, 30): 27, Stack(FORECAST, 8, 30): 22, Stack(FEWER_STEPS, 6, 30): 19})
    forecast, fewer = (known.estimate(Stack(base, 18, 30)).level for base in (FORECAST, FEWER_STEPS))
    assert forecast > fewer + 3

"""A short tuning, for tests that need a fitted plan, and made-up times for a tuning's runs."""

from unittest import mock

from impasto.tune.evaluate import Measurement

ONE_SEED = ["--num-outputs-per-prompt", 1]


def quick_plan(engine, prompts=("a fox", "two boats"), **options):
    """Return a forecast that halves the work, from one run to fit on and one to score on."""
    outputs = dict(prompt=list(prompts), num_outputs_per_prompt=1) if prompts else dict(num_outputs_per_prompt=2)
    return engine.tune(**outputs | dict(speedup=2, techniques="forecast") | options)


def assumed_run_times():
    """Return a patch that times runs by their work, with int8 and a tiny decoder twice as fast.

    A tuning's times decide which plans it tries, how many runs it scores each on, and which plan it chooses.
    """
    of = Measurement.of

    def timed(result):
        run, plan = of(result), result.request.cache_plan
        denoise = run.work / (2 if plan and "quantization" in plan.load_options else 1)
        decode = result.metrics["blocks_total"] / run.steps * (1 if result.request.use_tiny_decoder else 2)
        return run.model_copy(update=dict(encode=0, denoise=denoise / 1000, decode=decode / 1000))

    return mock.patch.object(Measurement, "of", timed)

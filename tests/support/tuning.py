"""A short tuning, for tests that need a fitted plan."""

ONE_SEED = ["--num-outputs-per-prompt", 1]


def quick_plan(engine, prompts=("a fox", "two boats"), **options):
    """Return a forecast that halves the work, from one run to fit on and one to score on."""
    outputs = dict(prompt=list(prompts), num_outputs_per_prompt=1) if prompts else dict(num_outputs_per_prompt=2)
    return engine.tune(**outputs | dict(speedup=2, techniques="forecast") | options)

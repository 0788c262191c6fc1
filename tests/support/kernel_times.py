"""Fixed timings for the kernels that `autotune_once` compares, so that a test does not depend on which is faster."""

from impasto.compilation import autotune


def assume_gain(monkeypatch, factor):
    """Make each candidate that passes its check count as `factor` times as fast as the one before it."""

    def with_assumed_times(*args, **kwargs):
        result = measure(*args, **kwargs)
        result.seconds = {name: factor**-place for place, name in enumerate(result.seconds)}
        result.was_busy = False
        return result

    measure = autotune.autotune
    monkeypatch.setattr(autotune, "_ROUNDS", range(0))
    monkeypatch.setattr(autotune, "autotune", with_assumed_times)

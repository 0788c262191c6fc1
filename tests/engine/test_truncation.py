"""Warnings for prompts that a pipeline truncates. The tiny tokenizers make a token of each byte, and add one."""

import pytest

import tiny

pytestmark = pytest.mark.filterwarnings("ignore::impasto.ImpastoWarning")

LONG = "a red fox " * 9 + "asleep"  # 97 tokens
RAISE = "shorten it, or raise max_sequence_length if the model allows"


def warnings_of(engine, family, **values):
    call = {name: value for name, value in (tiny.ALL_CALLS[family] | values).items() if value is not None}
    return engine(family).generate(diffusers_kwargs=call | dict(num_inference_steps=2)).warnings


@pytest.mark.parametrize(
    ("family", "values", "expected"),
    [
        ("wan21", dict(prompt=LONG, num_videos_per_prompt=2), f"prompt: was truncated from 97 tokens to 32; {RAISE}"),
        ("wan21", dict(negative_prompt=LONG), f"negative_prompt: was truncated from 97 tokens to 32; {RAISE}"),
        ("wan21", dict(prompt="x" * 32), f"prompt: was truncated from 33 tokens to 32; {RAISE}"),
        (
            "wan21-modular",
            dict(prompt=LONG, max_sequence_length=32),
            f"prompt: was truncated from 97 tokens to 32; {RAISE}",
        ),
        ("sdxl", dict(prompt=LONG), "prompt: was truncated from 97 tokens to 64; shorten it"),
        ("sd", dict(negative_prompt=LONG), "negative_prompt: was truncated from 97 tokens to 64; shorten it"),
        (
            "flux",
            dict(prompt=LONG),
            "prompt: was truncated from 97 tokens to 32 and from 97 tokens to 64, "
            f"for different text encoders; {RAISE}",
        ),
    ],
)
def test_a_truncated_prompt_is_reported_once(family, values, expected, engine):
    assert warnings_of(engine, family, **values) == [expected]


def test_a_prompt_that_just_fits_is_not_reported(engine):
    assert not warnings_of(engine, "wan21", prompt="x" * 31)


@pytest.mark.parametrize(("family", "length"), [("qwenimage", 256), ("flux2", 256), ("zimage", 32), ("longcat", None)])
def test_a_prompt_in_a_template(family, length, engine):
    assert not warnings_of(engine, family, max_sequence_length=length)
    (warning,) = warnings_of(engine, family, prompt=LONG * 6, max_sequence_length=length)
    assert "truncated" in warning

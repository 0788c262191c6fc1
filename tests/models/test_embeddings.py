"""A repeated prompt is not encoded again."""

import pytest

import tiny
from helpers import arrays, same, stock, stock_pipeline
from loading import load, made, own_pipeline, write_lora


def record_encoder_calls(engine):
    calls = []
    for encoder in engine._model.text_encoders.values():
        encoder.register_forward_hook(lambda *_: calls.append(None))
    return calls


@pytest.mark.parametrize("family", ["flux", "sd3", "wan21", "qwenimage-edit", "ltx2", "stableaudio"])
def test_a_repeated_prompt_is_a_cache_hit_and_matches_stock(family, folder):
    expected = stock(stock_pipeline(folder(family)), 1, **tiny.CALLS[family])
    with load(folder(family)) as engine:
        calls = record_encoder_calls(engine)
        assert same(made(engine, family), expected) and calls
        calls.clear()
        assert same(made(engine, family), expected) and not calls
        other = engine.generate(seed=1, diffusers_kwargs=tiny.CALLS[family] | dict(prompt="a blue owl"))
        assert not same(arrays(other), expected) and calls


def test_a_lora_in_the_encoder_gets_its_own_entry(folder, tmp_path):
    pipe = own_pipeline(folder("sd"))
    file = write_lora(tmp_path / "x.safetensors", pipe, 0, ("q_proj", "v_proj"), ("text_encoder",))
    with load(folder("sd")) as cached, load(folder("sd"), embedding_cache_mb=0) as plain:
        outputs = [made(cached, "sd", **lora) for lora in ({}, dict(lora_path=file), {})]
        assert same(outputs[1], made(plain, "sd", lora_path=file))
        assert same(outputs[0], outputs[2]) and not same(outputs[0], outputs[1])
        assert plain.stats()["embedding_cache"] == {"hits": 0, "misses": 0, "bytes": 0}


def test_the_cache_evicts_the_least_recently_used(folder):
    def encode(prompt):
        engine.generate(**tiny.WAN | dict(prompt=prompt, max_sequence_length=2048, num_inference_steps=1))

    with load(folder("wan21"), embedding_cache_mb=1) as engine:  # four entries, with the negative prompt's
        calls = record_encoder_calls(engine)
        for prompt in ("a", "b", "c", "a", "d", "a"):
            encode(prompt)
        assert (len(calls), engine.stats()["embedding_cache"]["bytes"]) == (5, 2**20)
        encode("b")
        assert len(calls) == 6


def test_a_hook_that_a_pipeline_reads_its_encoder_through_is_called(folder):
    with load(folder("qwenimage")) as engine:
        made(engine, "qwenimage")
        for _ in range(2):
            seen = []
            with engine._model.text_encoders["text_encoder"].lm_head.register_forward_hook(
                lambda *_, s=seen: s.append(1)
            ):
                made(engine, "qwenimage")
            assert seen

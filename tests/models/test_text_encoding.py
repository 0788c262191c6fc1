"""Tests of the speed mode's text encoding: the early exit, and the trial that removes padding. Nothing is compiled."""

import functools
import logging
import shutil
from contextlib import contextmanager

import diffusers
import pytest
import torch
import transformers

from impasto import Engine
from impasto.compilation import autotune, cache
from impasto.engine.open_model import open_model
from impasto.models.encoding.padding import Padding

import tiny
from helpers import arrays, close, psnr, stock, stock_pipeline, watching
from loading import load, own_pipeline, write_lora
from tiny import text

pytestmark = pytest.mark.filterwarnings("ignore::impasto.ImpastoWarning")

PROMPTS = ("an owl", "two grey cats on a wall", "a prompt that is long enough to fill all of the thirty-two positions")
DISCARDED, MASKED = ("left out", "the pipeline discards it"), ("left out", "the denoiser masks it")
READ = ("kept", "the denoiser reads it")


@pytest.fixture(scope="module", autouse=True)
def _uncompiled():
    with pytest.MonkeyPatch.context() as patch, torch.compiler.set_stance("force_eager"):
        patch.setattr(autotune, "_ROUNDS", range(1, 1))
        yield


def call_of(family, **changes):
    without_cfg = dict(guidance_scale=1.0) if family == "flux2klein" else {}  # as its distilled checkpoints run
    return tiny.ALL_CALLS[family] | dict(num_inference_steps=2) | without_cfg | changes


def speed_options(family, **options):
    warmup = dict(diffusers_kwargs=call_of(family))
    return dict(performance_mode="speed", warmup_request=warmup, batching_max_size=1) | options


def decided(engine, what):
    return {(entry["chosen"], entry["reason"]) for entry in engine.stats()["speed"] if entry["what"] == what}


def matches_stock(engine, pipe, call):
    return close(arrays(engine.generate(seed=1, diffusers_kwargs=call)), stock(pipe, 1, **call))


@contextmanager
def lengths_seen(module):
    """Yield a list that collects the number of positions in each call of a module."""
    lengths = []
    with module.register_forward_pre_hook(lambda _, args: lengths.append(args[0].shape[1])):
        yield lengths


def first_linear(engine):
    return next(m for m in engine._model.text_encoders["text_encoder"].modules() if isinstance(m, torch.nn.Linear))


@pytest.mark.parametrize(
    ("family", "padding", "layers"),
    [
        ("wan21", {DISCARDED}, "all"),
        ("zimage", {DISCARDED}, "up to layers.0"),
        ("flux2klein", {READ}, "up to model.norm"),
        ("flux", set(), "all"),  # it gives its encoders no mask
        *(
            pytest.param(*row, marks=pytest.mark.long)
            for row in [
                ("ltx2", {DISCARDED}, "up to model.language_model.norm"),  # padded on the left
                ("krea2", {MASKED}, None),  # padded in the middle
                ("hunyuanvideo15", {MASKED}, None),
                ("longcat", {READ}, "up to model.language_model.norm"),
                ("qwenimage-edit", set(), "up to model.language_model.norm"),
                ("qwenimage21", set(), "all"),  # it hooks the last norm
            ]
        ),
    ],
)
def test_families_match_stock(folder, family, padding, layers):
    pipe = stock_pipeline(folder(family))
    with load(folder(family), **speed_options(family)) as engine:
        assert decided(engine, "text_encoder's padding") == padding
        assert layers is None or {chosen for chosen, _ in decided(engine, "text_encoder's layers")} == {layers}
        for prompt in PROMPTS:
            assert matches_stock(engine, pipe, call_of(family, prompt=prompt))


def test_prompts_are_encoded_without_padding_and_cached(folder, caplog):
    call = call_of("wan21", negative_prompt="blur")
    del call["prompt"]
    with caplog.at_level(logging.INFO, "impasto"), load(folder("wan21"), **speed_options("wan21")) as engine:
        assert "text_encoder's padding: left out (the pipeline discards it)" in caplog.messages
        with lengths_seen(first_linear(engine)) as lengths:
            result = engine.generate(list(PROMPTS), seed=1, **call)
        assert sorted(lengths) == [5, 7, 24, 32]  # a token for each byte, and the end; the negative prompt once
    for index, prompt in enumerate(PROMPTS):
        assert close(arrays(result, index), stock(stock_pipeline(folder("wan21")), 1 + index, prompt=prompt, **call))


def test_other_pipeline_settings_keep_their_padding(folder):
    with load(folder("zimage"), **speed_options("zimage")) as engine, lengths_seen(first_linear(engine)) as lengths:
        engine.generate(diffusers_kwargs=call_of("zimage", prompt="owl", guidance_scale=0, output_type="np"))
        engine.generate(diffusers_kwargs=call_of("zimage", prompt="owl", guidance_scale=0, cfg_truncation=0.5))
    assert lengths == [4, 32]


@pytest.mark.long
def test_a_modular_pipeline_with_two_latents_and_a_call_for_each_branch(folder):
    with load(folder("ltx2-modular"), **speed_options("ltx2-modular")) as engine:
        assert decided(engine, "text_encoder's padding") == {DISCARDED}


@pytest.mark.long
def test_a_pipeline_that_calls_the_model_inside_its_encoder(folder, engine):
    call = call_of("minimax-h3", prompt="an owl")
    with load(folder("minimax-h3"), **speed_options("minimax-h3")) as ours:
        layers = ours._model.text_encoders["text_encoder"].model.language_model.layers
        with lengths_seen(layers[49]) as read, lengths_seen(layers[50]) as unread:
            found, expected = (each.generate(seed=1, diffusers_kwargs=call) for each in (ours, engine("minimax-h3")))
    assert close(arrays(found), arrays(expected)) and read and not unread


@pytest.fixture
def deep_klein(folder):
    """A function that loads FLUX.2-klein with more layers than its pipeline reads, and the stock pipeline."""
    torch.manual_seed(0)
    encoder = text.qwen3(30).eval()
    pipe = own_pipeline(folder("flux2klein"), text_encoder=text.qwen3(30).eval())
    pipe.text_encoder.load_state_dict(encoder.state_dict())
    processor = open_model(dict(model_path=folder("flux2klein"), device="cpu", **speed_options("flux2klein")))
    return functools.partial(Engine, processor, components={"text_encoder": encoder}), encoder, pipe


def test_unread_layers_and_the_head_are_skipped(deep_klein):
    start, encoder, pipe = deep_klein
    with lengths_seen(encoder.model.layers[0]) as passes, lengths_seen(encoder.lm_head) as heads, start() as engine:
        assert (len(passes), len(heads)) == (2, 1)  # the warm-up's own pass, and the trial's
        assert {chosen for chosen, _ in decided(engine, "text_encoder's layers")} == {"up to model.layers.26"}
        with lengths_seen(encoder.model.layers[26]) as read, lengths_seen(encoder.model.layers[27]) as unread:
            assert matches_stock(engine, pipe, call_of("flux2klein", prompt="an owl"))
        assert read and not unread and len(heads) == 1
        for prompt in PROMPTS[:2]:
            assert matches_stock(engine, pipe, call_of("flux2klein", prompt=prompt, text_encoder_out_layers=(1, 2, 29)))


@pytest.mark.parametrize("is_stored", [True, False])
def test_the_first_request_exits_early_after_a_start_without_a_warm_up(deep_klein, monkeypatch, is_stored):
    start, encoder, pipe = deep_klein
    start().close()
    if not is_stored:
        shutil.rmtree(cache.cache_folder() / "text-encoding")
    monkeypatch.setattr("impasto.engine.engine.warm_up", lambda *_: None)  # as when its calls are long, and stored
    with lengths_seen(encoder.model.layers[0]) as passes, start() as engine:
        assert len(passes) == (not is_stored)
        with lengths_seen(encoder.model.layers[27]) as unread:
            assert matches_stock(engine, pipe, call_of("flux2klein", prompt="an owl"))
    assert not unread


def test_an_output_that_only_some_prompts_read_is_computed(deep_klein, monkeypatch):
    def encode(**arguments):
        return stock_encode(**arguments | dict(hidden_states_layers=(9, 18, 29 if "owl" in str(arguments) else 27)))

    start, _, pipe = deep_klein
    stock_encode = diffusers.Flux2KleinPipeline._get_qwen3_prompt_embeds
    monkeypatch.setattr(diffusers.Flux2KleinPipeline, "_get_qwen3_prompt_embeds", staticmethod(encode))
    with start() as engine:
        for prompt in ("an owl", "two owls", "a cat"):
            with watching(engine) as calls:
                engine.generate(diffusers_kwargs=call_of("flux2klein", prompt=prompt))
            expected, _ = pipe.encode_prompt(prompt, max_sequence_length=32)
            assert torch.equal(calls[0]["encoder_hidden_states"], expected)
        assert {chosen for chosen, _ in decided(engine, "text_encoder's layers")} == {"up to model.layers.28"}


def wan_encoding(keep, side="right"):
    """Return a replacement for Wan's encoding. `keep` gives how many positions stay, from the number of tokens."""

    def encode(self, prompt, max_sequence_length, **_):
        settings = dict(padding="max_length", max_length=max_sequence_length, padding_side=side, return_tensors="pt")
        inputs = self.tokenizer(prompt, truncation=True, **settings)
        states = self.text_encoder(inputs.input_ids, attention_mask=inputs.attention_mask).last_hidden_state
        kept = torch.arange(max_sequence_length) < keep(int(inputs.attention_mask.sum()))
        return states * (kept if side == "right" else kept.flip(0))[:, None]

    return encode


def test_padding_that_only_other_lengths_read_is_kept(folder, monkeypatch):
    """The warm-up's prompt has ten tokens, so rounding up to a multiple of ten shows nothing on it."""
    monkeypatch.setattr(diffusers.WanPipeline, "_get_t5_prompt_embeds", wan_encoding(lambda n: -(-n // 10) * 10))
    options = speed_options("wan21", warmup_request=dict(diffusers_kwargs=call_of("wan21", guidance_scale=1.0)))
    with load(folder("wan21"), **options) as engine:
        assert decided(engine, "text_encoder's padding") == {READ}


@pytest.mark.parametrize(
    ("side", "expected"), [("right", DISCARDED), ("left", ("kept", "the encoder's output differs without it"))]
)
def test_absolute_positions_need_their_left_padding(folder, monkeypatch, side, expected):
    monkeypatch.setattr(diffusers.WanPipeline, "_get_t5_prompt_embeds", wan_encoding(lambda n: n, side))
    sizes = dict(hidden_size=tiny.WIDTH, num_hidden_layers=1, num_attention_heads=2, intermediate_size=32)
    encoder = transformers.BertModel(transformers.BertConfig(vocab_size=text.VOCAB, **sizes)).eval()
    processor = open_model(dict(model_path=folder("wan21"), device="cpu", **speed_options("wan21")))
    with Engine(processor, components={"text_encoder": encoder}) as engine:
        assert decided(engine, "text_encoder's padding") == {expected}


@pytest.mark.parametrize("moment", ["without padding", "on the second prompt", "with an edited output"])
def test_a_trial_that_runs_out_of_memory_is_repeated_by_the_next_start(folder, monkeypatch, moment):
    def encode(self, prompt, **arguments):
        states = stock_encode(self, prompt=prompt, **arguments)
        if (moment == "on the second prompt" and "snow" in prompt[0]) or (
            moment == "with an edited output" and not states.any()
        ):
            exhaust()
        return states

    def exhaust(*_):
        raise torch.OutOfMemoryError

    stock_encode = diffusers.WanPipeline._get_t5_prompt_embeds
    with monkeypatch.context() as patch:
        patch.setattr(diffusers.WanPipeline, "_get_t5_prompt_embeds", encode)
        if moment == "without padding":
            patch.setattr(Padding, "remove", exhaust)
        with load(folder("wan21"), **speed_options("wan21")) as engine:
            entries = [entry for entry in engine.stats()["speed"] if "padding" in entry["what"]]
    assert {(entry["chosen"], entry["reason"].partition(":")[0]) for entry in entries} == {("kept", "the trial failed")}
    with load(folder("wan21"), **speed_options("wan21")) as engine:
        assert decided(engine, "text_encoder's padding") == {DISCARDED}


@pytest.mark.long
def test_a_second_start_repeats_no_trial(folder):
    with load(folder("wan21"), **speed_options("wan21")) as first:
        trial_passes = first.stats()["embedding_cache"]["misses"]
    with load(folder("wan21"), **speed_options("wan21")) as engine, lengths_seen(first_linear(engine)) as lengths:
        assert trial_passes > engine.stats()["embedding_cache"]["misses"] == 0
        assert [entry["cached"] for entry in engine.stats()["speed"] if "padding" in entry["what"]] == [True]
        assert matches_stock(engine, stock_pipeline(folder("wan21")), call_of("wan21", prompt="an owl"))
    assert lengths == [7, 1]


@pytest.mark.long
@pytest.mark.parametrize(
    "options",
    [
        dict(text_encoder_layerwise_offload=True),
        dict(text_encoder_cpu_offload=True, embedding_cache_mb=0),
        dict(text_encoder_quantization="int8"),
    ],
    ids=lambda options: next(iter(options)),
)
def test_offloaded_and_quantized_encoders(folder, options):
    with (
        load(folder("zimage"), **options) as plain,
        load(folder("zimage"), **speed_options("zimage", **options)) as engine,
    ):
        assert decided(engine, "text_encoder's padding") == {DISCARDED}
        for prompt in PROMPTS:
            request = dict(seed=1, diffusers_kwargs=call_of("zimage", prompt=prompt))
            assert close(arrays(engine.generate(**request)), arrays(plain.generate(**request)))


@pytest.mark.long
def test_a_text_encoder_lora_at_each_scale(folder, tmp_path):
    path, found = folder("zimage"), []
    lora = write_lora(tmp_path / "a.safetensors", stock_pipeline(path), 0, ("v_proj",), ("text_encoder",))
    with load(path, lora_path=lora) as plain, load(path, **speed_options("zimage", lora_path=lora)) as engine:
        for scale in (1, 0):
            request = dict(seed=1, lora_scale=scale, diffusers_kwargs=call_of("zimage"))
            found.append(arrays(engine.generate(**request)))
            assert close(found[-1], arrays(plain.generate(**request)))
    assert not close(*found)


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, dict(text_encoder_layerwise_offload=True, dit_cpu_offload=True)], ids=len)
def test_on_a_device_with_a_merged_lora(folder, device, tmp_path, options):
    path = folder("zimage")
    parts = ("transformer", "text_encoder")
    lora = write_lora(tmp_path / "a.safetensors", stock_pipeline(path), 0, ("to_v", "v_proj"), parts)
    options = options | dict(device=device, dit_precision="fp32", vae_precision="fp32", lora_path=lora)
    with (
        Engine.from_pretrained(path, **options) as plain,
        Engine.from_pretrained(path, **speed_options("zimage", **options)) as engine,
    ):
        assert decided(engine, "text_encoder's padding") == {DISCARDED}
        assert [reason for _, reason in decided(engine, "LoRA")] == ["every update survives rounding"]
        for scale in (1, 0.5):
            request = dict(seed=1, lora_scale=scale, diffusers_kwargs=call_of("zimage", prompt="an owl"))
            assert psnr(*(each.generate(**request).images[0] for each in (engine, plain))) > 50

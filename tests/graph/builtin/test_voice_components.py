"""The voice graph's components, tested in this process."""

import functools
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import torch
import transformers

from impasto import CancelledError, GenerationError, ImpastoWarning, ModelError, RequestError
from impasto.graph.builtin.audio import resample
from impasto.graph.builtin.conversation import Conversation
from impasto.graph.builtin.tokens import Detokenizer, SamplingParams, seeded_generator
from impasto.graph.builtin.voice.chat import ChatModel
from impasto.graph.builtin.voice.piper import Voice
from impasto.graph.builtin.voice.sentences import MAX_CHARS, sentences, strip_markdown

from tiny import omni

PROMPTS = ["Hi", "A much longer question than the others, by some way", "Why not?", "One more of middling length"]


@pytest.fixture(scope="module")
def tiny_chat(tmp_path_factory):
    """A tiny chat model with one sliding-window layer, and a repetition penalty in its generation config."""
    torch.manual_seed(0)
    path, tokenizer = tmp_path_factory.mktemp("chat"), omni.tokenizer()
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }}{% endfor %}<|im_start|>"
    sizes = dict(
        hidden_size=32, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2, num_key_value_heads=1
    )
    window = dict(use_sliding_window=True, sliding_window=12, max_window_layers=1, max_position_embeddings=512)
    config = transformers.Qwen2Config(vocab_size=len(tokenizer), initializer_range=0.3, **sizes, **window)
    model = transformers.Qwen2ForCausalLM(config)
    model.generation_config.update(eos_token_id=tokenizer.eos_token_id, repetition_penalty=1.3)
    model.save_pretrained(path)
    tokenizer.save_pretrained(path)
    return str(path)


@pytest.fixture
def chat(tiny_chat):
    return record_batch_sizes(ChatModel(tiny_chat))


def record_batch_sizes(chat):
    chat.batches = []
    chat.model.lm_head.register_forward_hook(lambda module, args, output: chat.batches.append(len(output)))
    return chat


def start(chat, text, cancelled=None, **fields):
    request = Conversation.parse({"messages": [{"role": "user", "content": text}], "max_tokens": 30} | fields)
    return chat.generate(request, cancelled or threading.Event())


def full_text(chunks):
    return "".join(chunk["text"] for chunk in chunks)


@functools.cache
def stock(path, text, max_tokens=30):
    tokenizer = transformers.AutoTokenizer.from_pretrained(path)
    inputs = tokenizer(text + "<|im_start|>", return_tensors="pt")
    output = transformers.AutoModelForCausalLM.from_pretrained(path).generate(**inputs, max_new_tokens=max_tokens)
    return tokenizer.decode(output[0, inputs.input_ids.shape[1] :], skip_special_tokens=True)


def test_requests_that_join_and_leave_at_any_token_equal_generate(chat, tiny_chat):
    lengths, replies, texts = [60, 20, 50, 30], [], []
    for prompt, length in zip(PROMPTS, lengths, strict=True):
        replies.append(start(chat, prompt, max_tokens=length))
        texts.append(next(replies[-1])["text"] + next(replies[-1])["text"])
    texts = [text + full_text(reply) for text, reply in zip(texts, replies, strict=True)]
    assert texts == [stock(tiny_chat, prompt, length) for prompt, length in zip(PROMPTS, lengths, strict=True)]
    assert max(chat.batches) == 4
    assert len(chat.batches) < sum(lengths) / 2


def test_loading_on_the_cpu_warns_if_there_is_a_gpu(tiny_chat, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    with pytest.warns(ImpastoWarning, match="loading on the CPU; to use the GPU"):
        ChatModel(tiny_chat)


def test_samples_that_were_never_scaled_are_refused():
    def parse(peak):
        return Conversation.parse({"task": "transcribe", "audio": {"samples": np.array([0, peak]), "rate": 16000}})

    assert parse(-1.5).has_audio
    with pytest.raises(RequestError, match="a sample reaches 32768; scale them"):
        parse(-32768.0)


def test_sixteen_threads_each_get_their_own_sampling_and_seed(chat):
    def ask(index):
        return full_text(start(chat, PROMPTS[0], seed=index, temperature=0.8 + index / 20, top_p=1 - index / 100))

    alone = [ask(index) for index in range(16)]
    with ThreadPoolExecutor(16) as pool:
        assert list(pool.map(ask, range(16))) == alone
    assert len(set(alone)) == 16


def test_a_closed_a_cancelled_and_a_failed_request_do_not_affect_the_others(chat, tiny_chat):
    cancelled = threading.Event()
    kept, closed, dropped = start(chat, PROMPTS[0]), start(chat, PROMPTS[1]), start(chat, PROMPTS[2], cancelled)
    first = next(kept)["text"]
    next(closed), next(dropped)
    closed.close()
    cancelled.set()
    with pytest.raises(CancelledError):
        next(dropped)

    def refuse_prompts(module, args):
        if args[0].shape[1] > 1:
            raise MemoryError("out of memory")

    with chat.model.get_input_embeddings().register_forward_pre_hook(refuse_prompts):
        with pytest.raises(GenerationError, match="out of memory"):
            next(start(chat, PROMPTS[3]))
        chat.batches.clear()
        assert first + full_text(kept) == stock(tiny_chat, PROMPTS[0])
    assert set(chat.batches) == {1}


def test_the_memory_fraction_bounds_the_batch_and_the_length(chat, tiny_chat):
    bytes_per_token = 2 * 2 * 16 * 4
    fraction = (chat.model.get_memory_footprint() + 100.5 * bytes_per_token) / psutil.virtual_memory().total
    small = record_batch_sizes(ChatModel(tiny_chat, mem_fraction_static=fraction))
    with ThreadPoolExecutor(4) as pool:
        texts = list(pool.map(lambda _: full_text(start(small, "Hi", max_tokens=45)), range(4)))
    assert texts == [stock(tiny_chat, "Hi", 45)] * 4
    first, second, third = (start(small, "Hi", max_tokens=45) for _ in range(3))
    next(first), next(second), next(third)
    assert max(small.batches) == 2
    with pytest.raises(RequestError, match=r"max_tokens: .* of 100 tokens"):
        next(start(small, "Hi", max_tokens=99))
    with pytest.raises(RequestError, match="mem_fraction_static"):
        ChatModel(tiny_chat, mem_fraction_static=1e-9)


def test_max_seq_len_ends_a_reply_and_refuses_a_long_prompt(tiny_chat):
    short = ChatModel(tiny_chat, max_seq_len=13)
    assert full_text(start(short, "Hi", max_tokens=None)) == stock(tiny_chat, "Hi", 10)
    with pytest.raises(RequestError, match=r"messages: .* limit is 13"):
        next(start(short, PROMPTS[1]))
    with pytest.raises(RequestError, match="max_seq_len: is over the 512"):
        ChatModel(tiny_chat, max_seq_len=513)


def test_sampling_draws_from_the_distribution_that_transformers_gives():
    logits, generator = torch.tensor([2.0, 0.5, 1.5, -1.0, 1.0, 0.0]), seeded_generator(0)
    warpers = [
        transformers.TemperatureLogitsWarper(1.5),
        transformers.TopKLogitsWarper(5),
        transformers.TopPLogitsWarper(0.8),
    ]
    expected = transformers.LogitsProcessorList(warpers)(None, logits[None]).softmax(1)[0].numpy()
    tokens = [SamplingParams(1.5, 0.8, 5).sample(logits, (), generator) for _ in range(3000)]
    drawn = np.bincount(tokens, minlength=6) / len(tokens)
    assert ((drawn == 0) == (expected == 0)).all()
    assert np.abs(drawn - expected).max() < 0.03
    assert SamplingParams(1e-300).sample(logits, (), generator) == 0
    assert SamplingParams(1, top_p=0).sample(logits, (), generator) == 0
    with pytest.raises(GenerationError, match="NaN"):
        SamplingParams().sample(logits * torch.nan, (), generator)


@pytest.mark.parametrize(
    ("stops", "text", "reason"),
    [
        (None, "né 世界 END. EN", "length"),
        (["END", "."], "né 世界 ", "stop"),
        (["ENDS", "EN!"], "né 世界 END. EN", "length"),
    ],
)
def test_a_reply_never_shows_half_a_character_or_of_a_stop_text(stops, text, reason):
    tokenizer = omni.tokenizer()
    tokens = tokenizer.encode("né 世界 END. EN")
    reply = Detokenizer(tokenizer, [], len(tokens), stops)
    assert "".join(reply.add(token) for token in tokens if not reply.finish_reason) == text
    assert reply.finish_reason == reason


@pytest.mark.parametrize(
    "pieces",
    [
        ["Pi is 3.14 or so.", " See example.com!", " Why?"],
        ["Dr. Lee met Mr. J. K. Jones, e.g. at 5 p.m. on Sunday.", " They left."],
        ["The U.S. Army has pens, ink, etc. in No. 5 store.", " It has hats, etc.", " So do I.", " Good."],
        ['He said "Stop."', " Then...", " nothing."],
        ["Steps:\n", "1. Boil it.", "\n2. Eat it."],
        ["你好。", "再见。"],
    ],
)
def test_sentences_are_the_same_however_the_text_arrives(pieces):
    text = "".join(pieces)
    assert list(sentences(text)) == list(sentences([text])) == pieces


@pytest.mark.parametrize(
    "pieces",
    [
        [
            "Yes, a piano is an instrument",
            " that has keys, strings and pedals.",
            " It is very large and heavy, I hear.",
        ],
        ["The price is just over 1,000 dollars,", " or so I am told."],
        ["It is Paris.", " It is a large and lovely city, which many people visit."],
    ],
)
def test_only_the_first_sentence_of_a_reply_may_be_cut_at_a_clause(pieces):
    text = "".join(pieces)
    assert list(sentences(text, early=True)) == list(sentences([text], early=True)) == pieces


def test_a_sentence_is_given_before_the_next_is_read():
    deltas = iter(["One", ".", " Two", " three"])
    assert next(sentences(deltas)) == "One."
    assert list(deltas) == [" three"]


@pytest.mark.parametrize(("unit", "ending"), [("word ", " "), ("some words, ", ","), ("x", "x")])
def test_a_long_reply_with_no_full_stop_is_cut(unit, ending):
    pieces = list(sentences(unit * 1000))
    assert "".join(pieces) == unit * 1000
    assert all(MAX_CHARS / 2 < len(piece) <= MAX_CHARS and piece.endswith(ending) for piece in pieces[:-1])
    assert len(pieces[-1]) <= MAX_CHARS


def test_markdown_is_not_read_aloud():
    words = strip_markdown("## **Bold** `code` and *this*: 2 * 3").split()
    assert words == ["Bold", "code", "and", "this", ":", "2", "*", "3"]


@pytest.mark.parametrize("rate", [8000, 22050, 48000])
def test_resampling_keeps_a_low_tone_and_filters_out_a_high_one(rate):
    def tone(pitch, rate):
        return np.sin(2 * np.pi * pitch * np.arange(rate) / rate).astype(np.float32)

    high = tone(10_000, rate) if rate > 20_000 else 0
    result = resample(tone(440, rate) + high, rate, 16_000)
    assert len(result) == 16_000
    assert np.abs(result - tone(440, 16_000))[200:-200].max() < 0.01


def test_a_missing_extra_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "piper", None)
    with pytest.raises(ModelError, match="pip install 'piper-tts"):
        Voice("en_US-ljspeech-medium", 1)


def test_a_missing_voice_is_named(tmp_path):
    with pytest.raises(ModelError, match=r"cannot load the voice .*lost\.onnx"):
        Voice(str(tmp_path / "lost.onnx"), 1)

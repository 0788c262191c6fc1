"""The qwen-omni graph against transformers' own `generate`, on a tiny checkpoint."""

import json
import pickle
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

from impasto import CancelledError, ModelError, RequestError
from impasto.graph import Graph, load_config
from impasto.graph.builtin.conversation import Conversation
from impasto.graph.builtin.qwen_omni import stages
from impasto.graph.builtin.qwen_omni.code2wav import Code2Wav
from impasto.graph.builtin.qwen_omni.submodels import load_submodel
from impasto.graph.builtin.qwen_omni.talker import Talker
from impasto.graph.builtin.qwen_omni.thinker import Thinker

from helpers import idle_stats
from tiny import omni

pytestmark = pytest.mark.long

TOKENS, FRAMES = 16, 40
GREEDY = {"temperature": 0, "max_tokens": FRAMES}
TEXT = {"type": "text", "text": "What is this?"}
AUDIO = {"type": "audio", "samples": np.random.default_rng(0).normal(0, 0.1, 20_000).astype("f"), "rate": 16_000}
IMAGE = {"type": "image", "pixels": np.random.default_rng(0).integers(0, 256, (64, 96, 3), np.uint8)}
CONVERSATIONS = {
    "text": [("user", [TEXT])],
    "audio": [("system", [TEXT]), ("user", [AUDIO])],
    "image": [("user", [IMAGE, TEXT])],
    "all": [("user", [AUDIO, TEXT]), ("assistant", [TEXT]), ("user", [TEXT, IMAGE])],
}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return str(omni.build(tmp_path_factory.mktemp("omni")))


@pytest.fixture(scope="module")
def graph(checkpoint):
    with Graph.load(checkpoint, runtime_overrides={"talker": GREEDY}) as graph:
        yield graph


@pytest.fixture(scope="module")
def thinker(checkpoint):
    return Thinker(checkpoint)


@pytest.fixture(scope="module")
def stock(checkpoint):
    """A function that returns the text, codes and waveform of transformers' `generate` for a request."""
    model = transformers.Qwen3OmniMoeForConditionalGeneration.from_pretrained(checkpoint)
    model.talker.config.audio_config = model.thinker.config.audio_config  # or it fails on an image with audio
    processor, codes = transformers.AutoProcessor.from_pretrained(checkpoint), []
    model.code2wav.register_forward_pre_hook(lambda module, args: codes.append(args[0][0].T.tolist()))

    def generate(request, **options):
        parts = [part for message in request["messages"] for part in message["content"]]
        inputs = processor(
            text=processor.apply_chat_template(request["messages"], add_generation_prompt=True, tokenize=False),
            audio=[part["samples"] for part in parts if part["type"] == "audio"] or None,
            images=[Image.fromarray(part["pixels"]) for part in parts if part["type"] == "image"] or None,
            return_tensors="pt",
        )
        options = {"thinker_eos_token_id": model.config.im_end_token_id, "talker_max_new_tokens": FRAMES} | options
        tokens, wave = model.generate(
            **inputs,
            speaker=request.get("voice", "Ethan"),
            thinker_max_new_tokens=request["max_tokens"],
            talker_do_sample=False,
            **options,
        )
        text = processor.decode(tokens[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
        return text, codes.pop(), wave[0, 0].numpy()

    results = {}

    def cached(request, **options):
        if (key := pickle.dumps((request, options))) not in results:
            results[key] = generate(request, **options)
        return results[key]

    return cached


def chat_request(name, **fields):
    messages = [{"role": role, "content": content} for role, content in CONVERSATIONS[name]]
    return {"messages": messages, "modalities": ["text", "audio"], "max_tokens": TOKENS} | fields


def one_turn(*content, role="user", **fields):
    return chat_request("text", messages=[{"role": role, "content": list(content)}], **fields)


def distance(wave, reference):
    assert wave.shape == reference.shape
    return np.abs(wave - reference).max() / reference.std()


def frames_of(checkpoint, request, chunks, **options):
    talker = Talker(checkpoint, "cpu", **options)
    embeddings = (chunk["embedding"] for chunk in chunks if "embedding" in chunk)
    return talker.generate(next(chunks)["prompt"], embeddings, request, threading.Event())


@pytest.mark.gpu
def test_three_stages_share_a_gpu(device, checkpoint, stock):
    roles = ("thinker", "talker", "code2wav") if device == "cuda" else ()
    placement = {f"{role}_{key}": value for role in roles for key, value in (("gpu", 0), ("memory_fraction", 0.1))}
    with Graph.load(checkpoint, precision="fp32", runtime_overrides={"talker": GREEDY}, **placement) as graph:
        with_media, result = graph.run(chat_request("all")), graph.run(chat_request("text"))
    text, _, wave = stock(chat_request("text"))
    assert result["text"] == text and distance(result["audio"], wave) < 0.1
    assert with_media["text"] == stock(chat_request("all"))[0]


def test_concurrent_requests_each_match_generate(graph, stock):
    requests = [*map(chat_request, CONVERSATIONS), chat_request("text", voice="chelsie")]
    waves = []
    for request, handle in [(request, graph.submit(request)) for request in requests]:
        chunks, result = [chunk.data for chunk in handle], handle.result()
        text, _, wave = stock(request)
        audio_chunks = [chunk["audio"] for chunk in chunks if "audio" in chunk]
        assert result["text"] == text == "".join(chunk.get("text", "") for chunk in chunks)
        assert distance(result["audio"], wave) < 1e-3
        assert len(audio_chunks) > 2 and np.array_equal(np.concatenate(audio_chunks), result["audio"])
        assert result["rate"] == 24_000
        waves.append(wave)
    assert min(distance(wave, waves[0]) for wave in waves[1:]) > 0.5  # so the match above could have failed


@pytest.mark.parametrize("name", ["text", "all"])
def test_the_codes_match_generate_and_start_before_the_thinker_ends(checkpoint, thinker, stock, name):
    request = Conversation.parse(chat_request(name))
    written = []
    chunks = (written.append(chunk) or chunk for chunk in thinker.generate(request, threading.Event()))
    frames = frames_of(checkpoint, request, chunks, **GREEDY)
    first = next(frames)
    assert sum("embedding" in chunk for chunk in written) == 1
    assert [first, *frames] == stock(chat_request(name))[1]


def test_replies_that_end_by_themselves_match_generate(checkpoint, thinker, stock, tmp_path):
    """Random weights never sample EOS, so two tokens that they do sample are made the EOS tokens."""
    request = chat_request("text")
    table = thinker.model.get_input_embeddings().weight
    chunks = [
        chunk for chunk in thinker.generate(Conversation.parse(request), threading.Event()) if "embedding" in chunk
    ]
    end = int((table == chunks[6]["embedding"]).all(1).nonzero())
    text, codes, _ = stock(request, thinker_eos_token_id=end)
    last = next(index for index in range(20, FRAMES) if codes[index][0] not in [each[0] for each in codes[:index]])

    shutil.copytree(checkpoint, tmp_path, dirs_exist_ok=True)
    config = json.loads((tmp_path / "config.json").read_text())
    config["im_end_token_id"], config["talker_config"]["codec_eos_token_id"] = end, codes[last][0]
    (tmp_path / "config.json").write_text(json.dumps(config))
    request = Conversation.parse(request)
    chunks = list(Thinker(str(tmp_path)).generate(request, threading.Event()))
    assert "".join(chunk.get("text", "") for chunk in chunks) == text[:-1]
    assert list(frames_of(str(tmp_path), request, iter(chunks), **GREEDY)) == codes[:last]


@pytest.mark.parametrize("sizes", [(1, 1), (3, 50)])
def test_audio_chunks_of_any_size_match_one_pass(checkpoint, sizes):
    decoder = Code2Wav(checkpoint, "cpu", None, *sizes)
    codes = torch.randint(omni.CODES, (45, 4), generator=torch.Generator().manual_seed(0))
    audio_chunks = list(decoder.decode(iter(codes.tolist())))
    assert distance(np.concatenate(audio_chunks), decoder.model(codes.T[None])[0, 0].numpy()) < 1e-3


def test_a_seed_repeats_sampled_text_and_codes(checkpoint, thinker):
    def sample(seed, temperature):
        request = Conversation.parse(chat_request("text", seed=seed, temperature=temperature))
        chunks = list(thinker.generate(request, threading.Event()))
        return [chunk.get("text") for chunk in chunks], list(frames_of(checkpoint, request, iter(chunks), max_tokens=8))

    first = sample(0, 1)
    assert first == sample(0, 1)
    assert first[0] != sample(1, 1)[0]
    assert sample(0, 0)[1] != sample(1, 0)[1]


def test_a_stop_text_is_neither_written_nor_spoken(graph):
    text = graph.run(chat_request("text", modalities=["text"]))["text"]
    stop = next(text[i : i + 2] for i in range(2, len(text)) if text[i : i + 2].isascii())
    stopped = graph.run(chat_request("text", stop=stop))
    assert stopped["text"] == text[: text.index(stop)]
    # The same words, ended by the limit: its last token is not spoken.
    limited = graph.run(chat_request("text", max_tokens=stopped["usage"]["completion_tokens"] - 1))
    assert distance(stopped["audio"], limited["audio"]) < 1e-3


def test_a_written_reply_skips_the_speech_stages(graph, stock):
    before = idle_stats(graph)
    result = graph.run(chat_request("image", modalities=["text"]))
    assert result["text"] == stock(chat_request("image"))[0] and "audio" not in result
    assert result["usage"]["completion_tokens"] == TOKENS
    assert [graph.stats()[name]["count"] - before[name]["count"] for name in graph.config.roles] == [1, 0, 0]


def test_a_cancel_and_edge_cases_do_not_affect_later_requests(graph, stock):
    handle = graph.submit(chat_request("text", max_tokens=5000))
    next(chunk for chunk in handle if "audio" in chunk.data)
    assert handle.cancel()
    with pytest.raises(CancelledError):
        handle.result()
    assert len(graph.run(chat_request("text", max_tokens=1))["audio"]) == 0
    for samples in (np.zeros(0, "f"), np.zeros(44_100, "f")):
        assert len(graph.run(one_turn(AUDIO | {"samples": samples, "rate": 44_100}, max_tokens=3))["audio"])
    assert distance(graph.run(chat_request("text"))["audio"], stock(chat_request("text"))[2]) < 1e-3


@pytest.mark.parametrize(
    ("payload", "message"),
    [
        ({"task": "speech", "text": "Hi"}, "task: this graph cannot do speech"),
        (chat_request("text", speed=2), "speed: this graph cannot apply it"),
        (chat_request("text", voice="alloy"), "voice: .* default, chelsie, ethan"),
        (chat_request("text", max_tokens=10**6), r"max_tokens: the messages leave \d+ of"),
        (one_turn(AUDIO, role="system"), "messages: a system message holds audio"),
        (one_turn({"type": "text", "text": "<|image_pad|>"}), "messages: .* marks media"),
        (one_turn(IMAGE | {"pixels": np.zeros((1, 999, 3), np.uint8)}), "messages: .* aspect ratio"),
    ],
)
def test_a_bad_request_is_refused_by_name(graph, payload, message):
    with pytest.raises(RequestError, match=message):
        graph.run(payload, timeout=120)


@pytest.mark.parametrize("submodel", ["thinker", "talker", "code2wav"])
def test_a_stage_needs_and_holds_only_its_own_weights(checkpoint, tmp_path, submodel):
    weights = load_file(f"{checkpoint}/model.safetensors")
    own = {name: weight for name, weight in weights.items() if name.startswith(submodel)}
    assert load_submodel(submodel, checkpoint, "cpu", None)[0].num_parameters() == sum(map(torch.numel, own.values()))
    shutil.copy(f"{checkpoint}/config.json", tmp_path)
    save_file({name: weight for name, weight in weights.items() if name not in own}, tmp_path / "model.safetensors")
    with pytest.raises(ModelError, match="lacks"):
        load_submodel(submodel, str(tmp_path), "cpu", None)


def test_overrides_by_role_reach_the_stages(checkpoint):
    config = load_config(checkpoint, thinker_gpu=0, talker_gpu=1, talker_mem_fraction_static=0.3)
    found = config.topology.stages
    assert [found[role].gpu for role in config.roles] == [0, 1, None]
    assert found["talker"].runtime.sglang_server_args.mem_fraction_static == 0.3
    assert load_config(config.to_dict()) == config
    for factory in (stages.thinker, stages.talker):
        with pytest.raises(RequestError, match="mem_fraction_static"):
            factory(checkpoint, "cpu", mem_fraction_static=1e-9)


def test_the_checkpoint_decides_the_stages(checkpoint, tmp_path):
    config = json.loads(Path(checkpoint, "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"enable_audio_output": False}))
    text_only = load_config("qwen-omni", model_path=tmp_path)
    assert text_only.topology.names == ["intake", "thinker", "reply"]
    with pytest.raises(RequestError, match="modalities: this model makes no audio"):
        stages.intake(text_only.capabilities.voices)(chat_request("text"))
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    with pytest.raises(RequestError, match="is not a Qwen3-Omni checkpoint"):
        load_config("qwen-omni", model_path=tmp_path)

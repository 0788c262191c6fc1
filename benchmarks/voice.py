"""Times a spoken question to the first audio of a three-sentence reply: the voice graph against its models in turn.

python benchmarks/voice.py [--questions 6] [--rounds 1]
"""

import argparse
import itertools
import os
import statistics
import time

import torch
import transformers
from huggingface_hub import hf_hub_download

from impasto.graph import Graph
from impasto.graph.builtin.audio import resample
from impasto.graph.builtin.voice.sentences import sentences

from contenders import interval, setting

TOPICS = ["the moon", "a piano", "coffee", "a river", "the sea", "a rainbow"]


class Sequential:
    """Runs stock transformers and Piper, one after another. Each has all the cores."""

    def __init__(self, config):
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
        from piper import PiperVoice

        self.processor = transformers.WhisperProcessor.from_pretrained(config.speech_to_text)
        self.whisper = transformers.WhisperForConditionalGeneration.from_pretrained(config.speech_to_text)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(config.model_path)
        self.chat = transformers.AutoModelForCausalLM.from_pretrained(config.model_path, dtype=torch.float32)
        stem = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
        self.voice = PiperVoice.load(*(hf_hub_download("rhasspy/piper-voices", stem + end) for end in ("", ".json")))

    def transcribe(self, samples):
        features = self.processor(samples, sampling_rate=16_000, return_tensors="pt")
        return self.processor.decode(
            self.whisper.generate(**features, language="en")[0], skip_special_tokens=True
        ).strip()

    def reply(self, text, max_tokens):
        messages = [{"role": "user", "content": text}]
        inputs = self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        return self.chat.generate(**inputs, max_new_tokens=max_tokens)[0, inputs["input_ids"].shape[1] :]

    def __call__(self, samples, max_tokens):
        start = time.perf_counter()
        text = self.tokenizer.decode(self.reply(self.transcribe(samples), max_tokens), skip_special_tokens=True)
        list(self.voice.synthesize(text))
        return text, time.perf_counter() - start


def streamed(graph, samples, max_tokens):
    messages = [{"role": "user", "content": [{"type": "audio", "samples": samples, "rate": 16_000}]}]
    start = time.perf_counter()
    handle = graph.submit({"messages": messages, "modalities": ["audio"], "language": "en", "max_tokens": max_tokens})
    arrivals = [time.perf_counter() - start for chunk in handle if "audio" in chunk.data]
    return handle.result()["text"], arrivals[0], arrivals[-1]


def question(graph, stock, topic):
    """Return a question's audio and the tokens in three sentences of its reply, or None if the reply is shorter."""
    spoken = graph.run({"task": "speech", "text": f"Please tell me about {topic}."})
    samples = resample(spoken["audio"], spoken["rate"], 16_000)
    tokens = stock.reply(stock.transcribe(samples), 120)
    pieces = list(itertools.islice(sentences([stock.tokenizer.decode(tokens)]), 4))
    if len(pieces) < 4:
        return None
    length = len("".join(pieces[:3]))
    return samples, next(count for count in itertools.count(1) if len(stock.tokenizer.decode(tokens[:count])) >= length)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--questions", type=int, default=len(TOPICS))
    parser.add_argument("--rounds", type=int, default=1)
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    rows = []
    with Graph.load("voice") as graph:
        stock = Sequential(graph.config)
        list(stock.voice.synthesize("Ready."))
        for topic in TOPICS[: args.questions]:
            if (asked := question(graph, stock, topic)) is None:
                print(f"{topic}: left out, as the reply is short")
                continue
            for _ in range(args.rounds):
                (theirs, sequential), (ours, first, last) = stock(*asked), streamed(graph, *asked)
                assert ours == theirs, "the graph's reply is not stock's"
                rows.append((first, last, sequential))
                print(
                    f"{topic}: {asked[1]} tokens, first audio after {first:.2f} s against {sequential:.2f} s",
                    flush=True,
                )

    ratios = [first / sequential for first, _, sequential in rows]
    first, last, sequential = map(statistics.median, zip(*rows, strict=True))
    low, high = interval(ratios, statistics.median)
    print(setting("cpu"))
    print(f"one after another: {sequential:.2f} s; the graph's first audio: {first:.2f} s, and its last: {last:.2f} s")
    print(f"first audio: {statistics.median(ratios):.2f}x ({low:.2f} to {high:.2f}); the target is at most 0.5x")


if __name__ == "__main__":
    main()

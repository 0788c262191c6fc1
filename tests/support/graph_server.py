"""Servers of the echo graph, and audio clips to send to them."""

import io
import json
import shutil
from pathlib import Path

import av
import numpy as np
import psutil
import yaml

import echo_graph
from serving import Server, wait_for

MODEL = "echo_graph"


class GraphServer(Server):
    """A server of the graph in echo_graph.py. Keywords override the capabilities that it declares."""

    def __init__(self, folder, *words, **capabilities):
        self.folder = folder
        follows = {"terminal": True, "can_accept_stream_before_payload": True}
        stages = [
            {"name": "think", "factory": "echo_graph.think", "factory_args": {"folder": str(folder)}},
            {"name": "speak", "factory": "echo_graph.speak", **follows},
        ]
        stages[0] |= {"next": "speak", "stream_to": ["speak"]}
        declared = {
            "tasks": ["chat", "speech", "transcribe"],
            "inputs": ["text", "image", "audio"],
            "outputs": ["text", "audio"],
            "voices": ["default", "low"],
            "takes_uploaded_voices": True,
        }
        file = write_graph(folder, {"stages": stages, "capabilities": declared | capabilities})
        super().__init__(folder, "--graph", file, *words, device=None)

    @property
    def request(self):
        """A summary of the last request that the graph was given."""
        return json.loads((self.folder / "request.json").read_text())

    @property
    def stages(self):
        return psutil.Process(self.worker.pid).children()

    def chat(self, content, **fields):
        return self.client.chat.completions.create(model=MODEL, messages=asking(content), **fields)

    def speech(self, text, voice="default", **fields):
        return self.client.audio.speech.create(model=MODEL, input=text, voice=voice, **fields).content

    def running(self, count):
        def settled():
            return all(self.metric("graph_stage_running", stage=name) == count for name in ("think", "speak"))

        wait_for(settled, f"{count} requests in each stage")


def write_graph(folder, graph):
    shutil.copy(echo_graph.__file__, folder)
    Path(folder, "echo_graph.yaml").write_text(yaml.safe_dump(graph))
    return Path(folder, "echo_graph.yaml")


def asking(content):
    return [{"role": "user", "content": content}]


def recording(pitch=300, seconds=1.0, muxer="wav", codec="pcm_s16le", rate=48000):
    """Return a stereo audio file of a tone."""
    file = io.BytesIO()
    frame = av.AudioFrame.from_ndarray(np.stack([echo_graph.tone(pitch, seconds, rate)] * 2), "fltp", "stereo")
    frame.sample_rate, frame.pts = rate, 0
    with av.open(file, "w", format=muxer) as container:
        stream = container.add_stream(codec, rate=rate, layout="stereo")
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


def listen(data, format=None):
    """Return the codec, pitch and seconds of a mono audio file."""
    if format in ("pcm", "pcm16"):
        samples = np.frombuffer(data, "<i2")
        return "pcm_s16le", echo_graph.pitch_of(samples, 24000), len(samples) / 24000
    with av.open(io.BytesIO(data)) as container:
        frames = list(container.decode(audio=0))
        codec, rate = container.streams.audio[0].codec_context.codec.canonical_name, frames[0].sample_rate
    samples = np.concatenate([frame.to_ndarray()[0] for frame in frames])
    return codec, echo_graph.pitch_of(samples, rate), len(samples) / rate

"""code2wav, the vocoder of Qwen3-Omni, which turns frames of audio codes into a waveform."""

import math
import threading
from collections.abc import Generator, Iterator
from itertools import chain, islice

import torch
from transformers import DynamicCache

from impasto.errors import GenerationError, RequestError
from impasto.graph.api import Context, stage
from impasto.graph.builtin.audio import Samples, concatenate_audio
from impasto.graph.builtin.ends import STREAM_CONCURRENCY, Data
from impasto.graph.builtin.pretrained import cache_keyword
from impasto.graph.builtin.qwen_omni.submodels import load_submodel
from impasto.options import Precision

SAMPLE_RATE = 24_000


class Code2Wav:
    """The vocoder stage, whose audio chunks concatenate to exactly what one pass over all the codes gives.

    Its transformer keeps a KV cache, and its convolutions are rerun on the frames in their receptive field. They also
    look ahead a little, so a chunk's last samples come with the next chunk.
    """

    def __init__(
        self,
        model_path: str,
        device: str = "cpu",
        precision: Precision | None = None,
        first_chunk_frames: int = 4,
        chunk_frames: int = 24,
    ) -> None:
        if not 1 <= first_chunk_frames <= chunk_frames:
            raise RequestError(f"should be from 1 to chunk_frames, which is {chunk_frames}", "first_chunk_frames")
        self.model, _ = load_submodel("code2wav", model_path, device, precision)
        self._chunk_sizes = first_chunk_frames, chunk_frames
        self._layers = [*chain.from_iterable(self.model.upsample), *self.model.decoder]
        self._context_frames = _receptive_field(self._layers)
        self._cache_keyword = cache_keyword(self.model.pre_transformer)
        self._lock = threading.Lock()
        list(self.decode(iter([[0] * self.model.config.num_quantizers] * 2)))  # warm-up

    @stage(concurrency=STREAM_CONCURRENCY)
    def __call__(self, _: None, chunks: Iterator[list[int]], context: Context) -> Generator[Data, None, Data]:
        audio_chunks = []
        for samples in self.decode(chunks):
            audio_chunks.append(samples)
            yield {"audio": samples, "rate": SAMPLE_RATE}
        return (context.payload() or {}) | {"audio": concatenate_audio(audio_chunks), "rate": SAMPLE_RATE}

    def decode(self, frames: Iterator[list[int]]) -> Iterator[Samples]:
        """Yield audio in chunks that double in length, so that audio starts early and little is recomputed later."""
        size, largest = self._chunk_sizes
        cache, states, frames_seen, samples_sent = DynamicCache(config=self.model.config), None, 0, 0
        while codes := list(islice(frames, size)):
            states, wave = self._forward(codes, cache, states)
            frames_seen += len(codes)
            chunk = wave[samples_sent - (frames_seen - states.shape[-1]) * int(self.model.total_upsample) :]
            if chunk.isnan().any():
                raise GenerationError("the audio holds NaN; load code2wav with a wider precision")
            samples_sent, size = samples_sent + len(chunk), min(2 * size, largest)
            yield chunk.clamp(-1, 1).float().cpu().numpy()

    @torch.inference_mode()
    def _forward(
        self, codes: list[list[int]], cache: DynamicCache, earlier: torch.Tensor | None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        model = self.model
        with self._lock:
            inputs = model.code_embedding(torch.tensor(codes, device=model.device).T + model.code_offset).mean(1)
            states = model.pre_transformer(inputs_embeds=inputs, **{self._cache_keyword: cache}, use_cache=True)[0].mT
            if earlier is not None:
                states = torch.cat([earlier[..., -self._context_frames :], states], dim=-1)
            wave = states
            for layer in self._layers:
                wave = layer(wave)
        return states, wave[0, 0]


def _receptive_field(layers: list[torch.nn.Module]) -> int:
    """Return how many frames back the convolutions see, plus one for the samples held for the next chunk."""
    frames, steps_per_frame = 1.0, 1
    for module in chain.from_iterable(layer.modules() for layer in layers):
        if isinstance(module, torch.nn.ConvTranspose1d):
            steps_per_frame *= module.stride[0]
        if isinstance(module, torch.nn.Conv1d | torch.nn.ConvTranspose1d):
            frames += (module.kernel_size[0] - 1) * module.dilation[0] / steps_per_frame
    return math.ceil(frames)

"""code2wav turns frames of codes into audio, a few frames at a time."""

import math
import threading
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

import torch
from transformers import DynamicCache

from impasto.errors import GenerationError, RequestError
from impasto.graph.builtin.pretrained import cache_keyword
from impasto.graph.builtin.qwen_omni.parts import load_part
from impasto.graph.builtin.sound import Samples
from impasto.options import Precision

RATE = 24_000


class Code2Wav:
    """The pieces join into exactly what one pass over all the codes gives.

    Its transformer keeps a KV cache, and its convolutions see again the frames that they can reach. They also look
    ahead a little, so a piece's last samples come with the next piece.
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
        self.model, _ = load_part("code2wav", model_path, device, precision)
        self._sizes = first_chunk_frames, chunk_frames
        self._layers = [*chain.from_iterable(self.model.upsample), *self.model.decoder]
        self._context = _reach(self._layers)
        self._keyword = cache_keyword(self.model.pre_transformer)
        self._turn = threading.Lock()
        list(self.decode(iter([[0] * self.model.config.num_quantizers] * 2)))  # warms up

    def decode(self, frames: Iterator[list[int]]) -> Iterator[Samples]:
        """Pieces that double in length, so that audio starts early and later pieces waste little."""
        size, largest = self._sizes
        cache, states, seen, given = DynamicCache(config=self.model.config), None, 0, 0
        while codes := list(islice(frames, size)):
            states, wave = self._forward(codes, cache, states)
            seen += len(codes)
            piece = wave[given - (seen - states.shape[-1]) * int(self.model.total_upsample) :]
            if piece.isnan().any():
                raise GenerationError("the audio holds NaN; load code2wav with a wider precision")
            given, size = given + len(piece), min(2 * size, largest)
            yield piece.clamp(-1, 1).float().cpu().numpy()

    @torch.inference_mode()
    def _forward(self, codes: list[list[int]], cache: Any, earlier: Any) -> tuple[torch.Tensor, torch.Tensor]:
        model = self.model
        with self._turn:
            inputs = model.code_embedding(torch.tensor(codes, device=model.device).T + model.code_offset).mean(1)
            states = model.pre_transformer(inputs_embeds=inputs, **{self._keyword: cache}, use_cache=True)[0].mT
            if earlier is not None:
                states = torch.cat([earlier[..., -self._context :], states], dim=-1)
            wave = states
            for layer in self._layers:
                wave = layer(wave)
        return states, wave[0, 0]


def _reach(layers: list[torch.nn.Module]) -> int:
    """How many frames back the convolutions can see, and one for the samples that were held over."""
    frames, steps_a_frame = 1.0, 1
    for module in chain.from_iterable(layer.modules() for layer in layers):
        if isinstance(module, torch.nn.ConvTranspose1d):
            steps_a_frame *= module.stride[0]
        if isinstance(module, torch.nn.Conv1d | torch.nn.ConvTranspose1d):
            frames += (module.kernel_size[0] - 1) * module.dilation[0] / steps_a_frame
    return math.ceil(frames)

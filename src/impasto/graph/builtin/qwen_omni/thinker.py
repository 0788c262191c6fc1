"""The thinker reads text, images and audio, and writes the reply."""

import threading
from collections.abc import Generator
from typing import Any

import numpy as np
import torch
from transformers import DynamicCache, Qwen3OmniMoeProcessor

from impasto.errors import CancelledError, RequestError
from impasto.graph.builtin.conversation import Conversation
from impasto.graph.builtin.pretrained import cache_capacity, cache_keyword, loading
from impasto.graph.builtin.qwen_omni.parts import CacheBudget, load_part
from impasto.graph.builtin.qwen_omni.prompt import model_inputs
from impasto.graph.builtin.tokens import Reply, Sampling, room_for_reply, seeded
from impasto.options import Precision


class Thinker:
    """Yields {"text"}; for a spoken reply also the talker's {"prompt"}, and then each token's {"embedding"}."""

    def __init__(
        self,
        model_path: str,
        device: str = "cpu",
        precision: Precision | None = None,
        max_seq_len: int | None = None,
        mem_fraction_static: float | None = None,
    ) -> None:
        with loading(model_path):
            self._processor = Qwen3OmniMoeProcessor.from_pretrained(model_path)
        self.model, self._config = load_part("thinker", model_path, device, precision)
        text = self.model.config.text_config
        if (max_seq_len or 0) > (context := text.max_position_embeddings):
            raise RequestError(f"is over the {context} tokens that {model_path} can read; lower it", "max_seq_len")
        self._budget = CacheBudget(cache_capacity(self.model, text, mem_fraction_static))
        self._max_seq_len = int(min(max_seq_len or context, self._budget.tokens))
        self._keyword = cache_keyword(self.model)
        self._turn = threading.Lock()  # requests take turns, a token each
        self._warm_up()

    def answer(
        self, request: Conversation, cancelled: threading.Event
    ) -> Generator[dict[str, Any], None, dict[str, Any]]:
        inputs = self._inputs(request)
        prompt = inputs["input_ids"][0].tolist()
        limit = room_for_reply(request, len(prompt), self._max_seq_len)
        reply = Reply(self._processor.tokenizer, [self._config.im_end_token_id], limit, request.stop)
        sampling, generator = Sampling.of(request, self.model.generation_config), seeded(request.seed)
        with self._budget.hold(len(prompt) + limit, cancelled):
            cache, positions, spoken = DynamicCache(), self._positions(inputs), 0
            logits, hidden = self._forward(cache, **inputs, position_ids=positions, output_hidden_states=request.speaks)
            if request.speaks:
                yield {"prompt": self._talker_prompt(inputs, hidden)}
            del hidden
            while not cancelled.is_set():
                token = sampling.pick(logits, prompt + reply.tokens, generator)
                if delta := reply.add(token):
                    yield {"text": delta}
                if request.speaks and spoken < (settled := reply.settled_tokens()):
                    yield {"embedding": self._embed(reply.tokens[spoken:settled])}
                    spoken = settled
                if reply.finish_reason:
                    return reply.result(len(prompt))
                positions = positions[..., -1:] + 1
                logits, _ = self._forward(cache, input_ids=self._tensor([[token]]), position_ids=positions)
        raise CancelledError("the request was cancelled")

    def _inputs(self, request: Conversation) -> dict[str, torch.Tensor]:
        inputs = model_inputs(self._processor, request, self._max_seq_len)
        return {
            name: value.to(self.model.device, self.model.dtype if value.is_floating_point() else None)
            for name, value in inputs.items()
        }

    def _positions(self, inputs: dict[str, torch.Tensor]) -> torch.Tensor:
        """Computed here because the model would keep a request's offset on itself."""
        # get_rope_index adds CPU tensors to its inputs, so it has to run on the CPU.
        layout = {name: value.cpu() for name, value in _layout(inputs).items()}
        positions: torch.Tensor = self.model.get_rope_index(
            inputs["input_ids"].cpu(), **layout, attention_mask=inputs["attention_mask"].cpu()
        )[0]
        return positions.to(self.model.device)

    @torch.inference_mode()
    def _forward(self, cache: Any, **inputs: Any) -> tuple[torch.Tensor, Any]:
        with self._turn:
            output = self.model.model(**inputs, **{self._keyword: cache}, use_cache=True)
            return self.model.lm_head(output[0][0, -1]), output.hidden_states

    def _talker_prompt(self, inputs: dict[str, torch.Tensor], hidden: Any) -> dict[str, Any]:
        """The talker reads the user's turns, with media as a middle layer sees them, and the reply's header."""
        config, tokens = self._config, inputs["input_ids"][0]
        starts = (tokens == config.im_start_token_id).nonzero()[:, 0].tolist()
        user = torch.zeros_like(tokens, dtype=torch.bool)
        for start, end in zip(starts, [*starts[1:], len(tokens)], strict=True):
            user[start:end] = tokens[start + 1] == config.user_token_id
        media = torch.isin(tokens, self._tensor([self.model.config.audio_token_id, self.model.config.image_token_id]))
        states = torch.where(media[:, None], hidden[config.talker_config.accept_hidden_layer][0], hidden[0][0])
        prompt = {
            "tokens": tokens[user],
            "states": states[user],
            "media": media[user],
            "header": states[starts[-1] :],
            "marks": self._embed([config.tts_bos_token_id, config.tts_eos_token_id, config.tts_pad_token_id]),
        }
        layout = {name: value.cpu() for name, value in _layout(inputs).items()}
        return {name: value.cpu() for name, value in prompt.items()} | {"layout": layout}

    def _embed(self, tokens: list[int]) -> torch.Tensor:
        embeddings: torch.Tensor = self.model.get_input_embeddings()(self._tensor(tokens)).cpu()
        return embeddings

    def _tensor(self, values: Any) -> torch.Tensor:
        return torch.tensor(values, device=self.model.device)

    def _warm_up(self) -> None:
        sound = {"type": "audio", "samples": np.zeros(1600, np.float32), "rate": 16000}
        picture = {"type": "image", "pixels": np.zeros((64, 64, 3), np.uint8)}
        inputs = self._inputs(Conversation.parse({"messages": [{"role": "user", "content": [sound, picture]}]}))
        self._forward(DynamicCache(), **inputs, position_ids=self._positions(inputs))


def _layout(inputs: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """The sizes of the images and audio clips, as get_rope_index names them."""
    layout = {"image_grid_thw": inputs["image_grid_thw"]} if "image_grid_thw" in inputs else {}
    if "feature_attention_mask" in inputs:
        layout["audio_seqlens"] = inputs["feature_attention_mask"].sum(-1)
    return layout

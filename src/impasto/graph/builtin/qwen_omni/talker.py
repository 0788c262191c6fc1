"""The talker turns the thinker's tokens, as they come, into frames of audio codes."""

import threading
from collections.abc import Generator, Iterator
from itertools import chain, islice, repeat
from typing import Any

import torch
from pydantic import Field
from transformers import DynamicCache

from impasto.errors import RequestError
from impasto.graph.builtin.conversation import DEFAULT_VOICE, Conversation
from impasto.graph.builtin.pretrained import cache_capacity, cache_keyword
from impasto.graph.builtin.qwen_omni.parts import CacheBudget, load_part
from impasto.graph.builtin.tokens import Sampling, seeded
from impasto.options import Precision
from impasto.utils.schema import Float, Int, Schema

_SPECIAL_CODES = 1024  # the end of the vocabulary, of which only the end mark may be chosen
_HEADER = 3  # <|im_start|>assistant\n


class TalkerOptions(Schema):
    """The defaults are those of transformers' `generate`. Temperature 0 is greedy."""

    max_tokens: Int = Field(default=4096, ge=2)
    temperature: Float = Field(default=0.9, ge=0, le=2)
    top_k: Int = Field(default=50, ge=0)
    top_p: Float = Field(default=1.0, ge=0, le=1)
    repetition_penalty: Float = Field(default=1.05, gt=0)


class Talker:
    def __init__(
        self,
        model_path: str,
        device: str,
        precision: Precision | None,
        mem_fraction_static: float | None,
        options: TalkerOptions,
    ) -> None:
        self.model, config = load_part("talker", model_path, device, precision)
        self._config, self._pad_token = self.model.config, config.tts_pad_token_id
        self._config.audio_config = config.thinker_config.audio_config  # get_rope_index reads it, yet it is not there
        self._budget = CacheBudget(cache_capacity(self.model, self._config.text_config, mem_fraction_static))
        self._max_tokens = options.max_tokens
        self._first = Sampling(options.temperature, options.top_p, options.top_k, options.repetition_penalty)
        self._rest = Sampling(1.0, top_p=0.8, top_k=50) if options.temperature else Sampling()
        self._keyword = cache_keyword(self.model)
        self._turn = threading.Lock()  # requests take turns, a frame each
        self._banned = torch.zeros(self._config.text_config.vocab_size, dtype=torch.bool, device=self.model.device)
        self._banned[-_SPECIAL_CODES:] = True
        self._banned[self._config.codec_eos_token_id] = False
        silence = self._codec([self._config.codec_pad_id] * 2)  # warms up
        self._frame(self._step(DynamicCache(), silence, self._positions(2))[1], 0, seeded(0))

    def speak(
        self,
        prompt: dict[str, Any],
        embeddings: Iterator[torch.Tensor],
        request: Conversation,
        cancelled: threading.Event,
    ) -> Generator[list[int], None, bool]:
        """Yields each frame's codes, waiting for the thinker only when it must. Returns whether it got to the end."""
        begin, end, pad = self._project(prompt["marks"])
        text = chain.from_iterable(map(self._project, chain([prompt["header"]], embeddings)))
        opening = list(islice(text, _HEADER + 1))
        if len(opening) <= _HEADER:  # an empty reply
            return True
        reply = torch.stack([*opening[:_HEADER], pad, pad, pad, pad, begin, opening[_HEADER]])
        reply[_HEADER:] += self._codec(self._opening_codes(request.voice))
        inputs = torch.cat([self._user_turns(prompt), reply])
        positions = self._positions(len(inputs), prompt)
        if len(inputs) >= self._budget.tokens:
            raise RequestError("are too long for the talker's memory; shorten them", "messages")
        limit = int(min(self._max_tokens, self._budget.tokens - len(inputs)))
        guide, generator, cache = chain(text, [end], repeat(pad)), seeded(request.seed), DynamicCache()
        said: list[int] = []
        with self._budget.hold(len(inputs) + limit, cancelled):
            while len(said) + 1 < limit:
                logits, hidden = self._step(cache, inputs, positions)
                said.append(self._first.pick(logits, said, generator))
                if said[-1] == self._config.codec_eos_token_id:
                    return True
                codes, sound = self._frame(hidden, said[-1], generator)
                yield codes
                inputs, positions = (sound + next(guide))[None], positions[..., -1:] + 1
        return False

    def _opening_codes(self, voice: str | None) -> list[int]:
        config, speakers = self._config, self._config.speaker_id
        if voice in (None, DEFAULT_VOICE):
            voice = "ethan" if "ethan" in speakers else next(iter(speakers))
        thinking = [config.codec_nothink_id, config.codec_think_bos_id, config.codec_think_eos_id]
        return [*thinking, speakers[voice], config.codec_pad_id, config.codec_bos_id]

    def _user_turns(self, prompt: dict[str, Any]) -> torch.Tensor:
        states = prompt["states"].to(self.model.device, self.model.dtype)
        media = prompt["media"].to(self.model.device)[:, None]
        return torch.where(media, self.model.hidden_projection(states), self.model.text_projection(states))

    def _positions(self, length: int, prompt: dict[str, Any] | None = None) -> torch.Tensor:
        if not (prompt and prompt["layout"]):
            return torch.arange(length, device=self.model.device).expand(3, 1, -1)
        tokens = torch.nn.functional.pad(prompt["tokens"], (0, length - len(prompt["tokens"])), value=self._pad_token)
        positions: torch.Tensor = self.model.get_rope_index(
            tokens[None], **prompt["layout"], attention_mask=torch.ones_like(tokens)[None]
        )[0]
        return positions.to(self.model.device)

    @torch.inference_mode()
    def _step(self, cache: Any, inputs: torch.Tensor, positions: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        with self._turn:
            hidden = self._last_state(self.model.model, cache, inputs, position_ids=positions)
            return self.model.codec_head(hidden).masked_fill(self._banned, -torch.inf), hidden

    @torch.inference_mode()
    def _frame(self, hidden: torch.Tensor, first: int, generator: torch.Generator) -> tuple[list[int], torch.Tensor]:
        """All of a frame's codes from its first, and the sum of their embeddings."""
        predictor, cache = self.model.code_predictor, DynamicCache()
        codes, embeddings = [first], [self._codec([first])]
        inputs = torch.cat([hidden[None], embeddings[0]])
        with self._turn:
            for head, table in zip(predictor.lm_head, predictor.get_input_embeddings(), strict=True):
                codes.append(self._rest.pick(head(self._last_state(predictor.model, cache, inputs)), (), generator))
                inputs = table(torch.tensor(codes[-1:], device=hidden.device))
                embeddings.append(inputs)
        return codes, torch.cat(embeddings).sum(0)

    def _last_state(self, model: Any, cache: Any, inputs: torch.Tensor, **more: Any) -> torch.Tensor:
        state: torch.Tensor = model(inputs_embeds=inputs[None], **{self._keyword: cache}, use_cache=True, **more)[0][
            0, -1
        ]
        return state

    def _project(self, embeddings: torch.Tensor) -> torch.Tensor:
        projected: torch.Tensor = self.model.text_projection(embeddings.to(self.model.device, self.model.dtype))
        return projected

    def _codec(self, codes: list[int]) -> torch.Tensor:
        embeddings: torch.Tensor = self.model.get_input_embeddings()(torch.tensor(codes, device=self.model.device))
        return embeddings

"""The talker, the model of Qwen3-Omni that turns the thinker's tokens into frames of audio codes as they arrive."""

from collections.abc import Generator, Iterator
from itertools import chain, islice, repeat
from threading import Event, Lock

import torch
from pydantic import Field
from transformers import DynamicCache, PreTrainedModel

from impasto.errors import RequestError
from impasto.graph.api import Context, stage
from impasto.graph.builtin.conversation import DEFAULT_VOICE, Conversation
from impasto.graph.builtin.ends import Data
from impasto.graph.builtin.pretrained import cache_keyword, kv_cache_capacity
from impasto.graph.builtin.qwen_omni.submodels import KVCacheBudget, load_submodel
from impasto.graph.builtin.qwen_omni.thinker import TalkerPrompt
from impasto.graph.builtin.tokens import SamplingParams, seeded_generator
from impasto.options import Precision
from impasto.utils.schema import Float, Int, Schema

_SPECIAL_CODES = 1024  # at the end of the vocabulary; of these only EOS may be sampled
_HEADER_TOKENS = 3  # <|im_start|>assistant\n


class TalkerOptions(Schema):
    """The talker's sampling options, with the defaults of transformers' `generate`. Temperature 0 is greedy."""

    max_tokens: Int = Field(default=4096, ge=2)
    temperature: Float = Field(default=0.9, ge=0, le=2)
    top_k: Int = Field(default=50, ge=0)
    top_p: Float = Field(default=1.0, ge=0, le=1)
    repetition_penalty: Float = Field(default=1.05, gt=0)


class Talker:
    """The stage that generates audio codes one frame at a time, with a separate KV cache for each request."""

    def __init__(
        self,
        model_path: str,
        device: str,
        precision: Precision | None = None,
        mem_fraction_static: float | None = None,
        **sampling: object,
    ) -> None:
        options = TalkerOptions.parse(sampling)
        self.model, config = load_submodel("talker", model_path, device, precision)
        self._config, self._pad_token = self.model.config, config.tts_pad_token_id
        self._config.audio_config = config.thinker_config.audio_config  # missing, but get_rope_index reads it
        self._budget = KVCacheBudget(kv_cache_capacity(self.model, self._config.text_config, mem_fraction_static))
        self._max_tokens = options.max_tokens
        self._first_code = SamplingParams(options.temperature, options.top_p, options.top_k, options.repetition_penalty)
        self._other_codes = SamplingParams(1.0, top_p=0.8, top_k=50) if options.temperature else SamplingParams()
        self._cache_keyword = cache_keyword(self.model)
        self._lock = Lock()  # requests interleave, one frame at a time
        self._suppressed = torch.zeros(self._config.text_config.vocab_size, dtype=torch.bool, device=self.model.device)
        self._suppressed[-_SPECIAL_CODES:] = True
        self._suppressed[self._config.codec_eos_token_id] = False
        silence = self._embed_codes([self._config.codec_pad_id] * 2)  # warm-up
        self._predict_frame(self._step(DynamicCache(), silence, self._positions(2))[1], 0, seeded_generator(0))

    @stage(concurrency=8)
    def __call__(self, payload: Data, chunks: Iterator[Data], context: Context) -> Generator[list[int], None, Data]:
        if (first := next(chunks, None)) is None:  # cancelled
            return {}
        request = Conversation.parse(payload["request"])
        embeddings = (chunk["embedding"] for chunk in chunks if "embedding" in chunk)
        complete = yield from self.generate(first["prompt"], embeddings, request, context.cancelled)
        return {} if complete else {"finish_reason": "length"}

    def generate(
        self, prompt: TalkerPrompt, embeddings: Iterator[torch.Tensor], request: Conversation, cancelled: Event
    ) -> Generator[list[int], None, bool]:
        """Yield each frame's codes, reading `embeddings` only as needed. Return False if the token limit cut it off."""
        begin, end, pad = self._project(prompt["tts_tokens"])
        text = chain.from_iterable(map(self._project, chain([prompt["header"]], embeddings)))
        opening = list(islice(text, _HEADER_TOKENS + 1))
        if len(opening) <= _HEADER_TOKENS:  # an empty reply
            return True
        reply = torch.stack([*opening[:_HEADER_TOKENS], pad, pad, pad, pad, begin, opening[_HEADER_TOKENS]])
        reply[_HEADER_TOKENS:] += self._embed_codes(self._opening_codes(request.voice))
        inputs = torch.cat([self._user_turns(prompt), reply])
        positions = self._positions(len(inputs), prompt)
        if len(inputs) >= self._budget.tokens:
            raise RequestError("are too long for the talker's memory; shorten them", "messages")
        limit = int(min(self._max_tokens, self._budget.tokens - len(inputs)))
        text_inputs, generator, cache = chain(text, [end], repeat(pad)), seeded_generator(request.seed), DynamicCache()
        first_codes: list[int] = []
        with self._budget.reserve(len(inputs) + limit, cancelled):
            while len(first_codes) + 1 < limit:
                logits, hidden = self._step(cache, inputs, positions)
                first_codes.append(self._first_code.sample(logits, first_codes, generator))
                if first_codes[-1] == self._config.codec_eos_token_id:
                    return True
                codes, frame_embedding = self._predict_frame(hidden, first_codes[-1], generator)
                yield codes
                inputs, positions = (frame_embedding + next(text_inputs))[None], positions[..., -1:] + 1
        return False

    def _opening_codes(self, voice: str | None) -> list[int]:
        config, speakers = self._config, self._config.speaker_id
        if voice in (None, DEFAULT_VOICE):
            voice = "ethan" if "ethan" in speakers else next(iter(speakers))
        thinking = [config.codec_nothink_id, config.codec_think_bos_id, config.codec_think_eos_id]
        return [*thinking, speakers[voice], config.codec_pad_id, config.codec_bos_id]

    def _user_turns(self, prompt: TalkerPrompt) -> torch.Tensor:
        states = prompt["states"].to(self.model.device, self.model.dtype)
        media = prompt["is_media"].to(self.model.device)[:, None]
        return torch.where(media, self.model.hidden_projection(states), self.model.text_projection(states))

    def _positions(self, length: int, prompt: TalkerPrompt | None = None) -> torch.Tensor:
        if not (prompt and prompt["media_sizes"]):
            return torch.arange(length, device=self.model.device).expand(3, 1, -1)
        tokens = torch.nn.functional.pad(prompt["tokens"], (0, length - len(prompt["tokens"])), value=self._pad_token)
        positions: torch.Tensor = self.model.get_rope_index(
            tokens[None], **prompt["media_sizes"], attention_mask=torch.ones_like(tokens)[None]
        )[0]
        return positions.to(self.model.device)

    @torch.inference_mode()
    def _step(
        self, cache: DynamicCache, inputs: torch.Tensor, positions: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        with self._lock:
            hidden = self._last_state(self.model.model, cache, inputs, position_ids=positions)
            return self.model.codec_head(hidden).masked_fill(self._suppressed, -torch.inf), hidden

    @torch.inference_mode()
    def _predict_frame(
        self, hidden: torch.Tensor, first: int, generator: torch.Generator
    ) -> tuple[list[int], torch.Tensor]:
        """Predict a frame's other codes from its first. Return all its codes, and the sum of their embeddings."""
        predictor, cache = self.model.code_predictor, DynamicCache()
        codes, embeddings = [first], [self._embed_codes([first])]
        inputs = torch.cat([hidden[None], embeddings[0]])
        with self._lock:
            for head, table in zip(predictor.lm_head, predictor.get_input_embeddings(), strict=True):
                logits = head(self._last_state(predictor.model, cache, inputs))
                codes.append(self._other_codes.sample(logits, (), generator))
                inputs = table(torch.tensor(codes[-1:], device=hidden.device))
                embeddings.append(inputs)
        return codes, torch.cat(embeddings).sum(0)

    def _last_state(
        self, model: PreTrainedModel, cache: DynamicCache, inputs: torch.Tensor, **kwargs: torch.Tensor
    ) -> torch.Tensor:
        kwargs[self._cache_keyword] = cache
        states: torch.Tensor = model(inputs_embeds=inputs[None], use_cache=True, **kwargs)[0]
        return states[0, -1]

    def _project(self, embeddings: torch.Tensor) -> torch.Tensor:
        projected: torch.Tensor = self.model.text_projection(embeddings.to(self.model.device, self.model.dtype))
        return projected

    def _embed_codes(self, codes: list[int]) -> torch.Tensor:
        embeddings: torch.Tensor = self.model.get_input_embeddings()(torch.tensor(codes, device=self.model.device))
        return embeddings

"""Token sampling and incremental detokenization, shared by the language-model stages."""

import secrets
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from transformers import GenerationConfig, PreTrainedTokenizerBase

from impasto.errors import GenerationError, RequestError
from impasto.graph.builtin.conversation import Conversation

_DEFAULT_MAX_TOKENS = 1024


@dataclass(frozen=True)
class SamplingParams:
    """How the next token is sampled from logits. Temperature 0 is greedy."""

    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    repetition_penalty: float = 1.0

    @classmethod
    def from_request(cls, request: Conversation, defaults: GenerationConfig) -> Self:
        """Return the request's settings, with defaults from a model's generation config."""
        temperature = request.temperature
        if temperature is None:
            do_sample = defaults.do_sample or request.top_p is not None
            temperature = (defaults.temperature or 1.0) if do_sample else 0.0
        top_p = (defaults.top_p or 1.0) if request.top_p is None else request.top_p
        return cls(temperature, top_p, defaults.top_k or 0, defaults.repetition_penalty or 1.0)

    def sample(self, logits: torch.Tensor, seen: Sequence[int], generator: torch.Generator) -> int:
        scores = logits.to("cpu", torch.float32, copy=True)
        if self.repetition_penalty != 1 and seen:
            index = torch.tensor(seen)
            old = scores[index]
            scores[index] = torch.where(old < 0, old * self.repetition_penalty, old / self.repetition_penalty)
        best, token = scores.max(0)
        if not best.isfinite():
            raise GenerationError("the model gave NaN or infinity; load it with a wider precision")
        if self.temperature == 0:
            return int(token)
        scores, tokens = scores.topk(min(self.top_k or len(scores), len(scores)))
        probabilities = ((scores - best).double() / self.temperature).softmax(0)
        kept = 1 + int((probabilities.cumsum(0)[:-1] < self.top_p).sum())
        # Sample in vocabulary order: batching changes rounding, which may swap two neighbours in the ranking.
        probabilities = torch.zeros(len(logits), dtype=torch.float64).scatter_(0, tokens[:kept], probabilities[:kept])
        return int(torch.multinomial(probabilities, 1, generator=generator))


def seeded_generator(seed: int | None) -> torch.Generator:
    return torch.Generator().manual_seed(secrets.randbits(63) if seed is None else seed)


def resolve_max_tokens(request: Conversation, prompt_tokens: int, max_seq_len: int) -> int:
    """Return the limit on new tokens, refusing a request that does not fit in `max_seq_len`."""
    available = max_seq_len - prompt_tokens
    if available < 1:
        raise RequestError(f"take {prompt_tokens} tokens, and the limit is {max_seq_len}; shorten them", "messages")
    if (request.max_tokens or 0) > available:
        raise RequestError(f"the messages leave {available} of {max_seq_len} tokens; lower it", "max_tokens")
    return request.max_tokens or min(_DEFAULT_MAX_TOKENS, available)


class Detokenizer:
    """Turns generated tokens into text, holding back partial characters and possible starts of stop strings."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, eos: Collection[int], max_tokens: int, stops: Sequence[str] | None
    ) -> None:
        self._tokenizer, self._eos, self._max_tokens, self._stops = tokenizer, eos, max_tokens, stops or ()
        self.tokens: list[int] = []
        self.text = ""
        self.finish_reason: str | None = None

    def add(self, token: int) -> str:
        """Append a token, and return the new text that can no longer change."""
        self.tokens.append(token)
        ended = token in self._eos
        text = self._decode(self.tokens[:-1] if ended else self.tokens)
        stop_offsets = [text.index(stop) for stop in self._stops if stop in text]
        if stop_offsets or ended:
            self.finish_reason, text = "stop", text[: min(stop_offsets, default=len(text))]
        elif len(self.tokens) >= self._max_tokens:
            self.finish_reason = "length"
        else:
            text = self._stable_prefix(text)
        delta = text[len(self.text) :]
        self.text += delta
        return delta

    def stable_token_count(self) -> int:
        """Return how many tokens cannot be part of a stop string, not counting the one that ended the reply."""
        count = len(self.tokens) - (self.finish_reason is not None)
        while self._stops and len(self._decode(self.tokens[:count])) > len(self.text):
            count -= 1
        return count

    def result(self, prompt_tokens: int) -> dict[str, object]:
        usage = {"prompt_tokens": prompt_tokens, "completion_tokens": len(self.tokens)}
        return {"text": self.text, "finish_reason": self.finish_reason, "usage": usage}

    def _decode(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False))

    def _stable_prefix(self, text: str) -> str:
        text = text.rstrip("\N{REPLACEMENT CHARACTER}")
        for start in range(len(self.text), len(text)):
            if any(stop.startswith(text[start:]) for stop in self._stops):
                return text[:start]
        return text

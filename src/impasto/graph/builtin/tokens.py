"""What every language-model stage does around its model: choosing a token, and turning tokens into a reply."""

import secrets
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch

from impasto.errors import GenerationError, RequestError
from impasto.graph.builtin.conversation import Conversation

_DEFAULT_MAX_TOKENS = 1024


@dataclass(frozen=True)
class Sampling:
    """Temperature 0 is greedy."""

    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    repetition_penalty: float = 1.0

    @classmethod
    def of(cls, request: Conversation, defaults: Any) -> Self:
        """The request's settings, laid over a model's generation config."""
        temperature = request.temperature
        if temperature is None:
            samples = defaults.do_sample or request.top_p is not None
            temperature = (defaults.temperature or 1.0) if samples else 0.0
        top_p = (defaults.top_p or 1.0) if request.top_p is None else request.top_p
        return cls(temperature, top_p, defaults.top_k or 0, defaults.repetition_penalty or 1.0)

    def pick(self, logits: torch.Tensor, seen: Sequence[int], generator: torch.Generator) -> int:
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
        chances = ((scores - best).double() / self.temperature).softmax(0)
        kept = 1 + int((chances.cumsum(0)[:-1] < self.top_p).sum())
        # Drawn in the vocabulary's order: a batch's rounding may swap two neighbours in the ranking.
        chances = torch.zeros(len(logits), dtype=torch.float64).scatter_(0, tokens[:kept], chances[:kept])
        return int(torch.multinomial(chances, 1, generator=generator))


def seeded(seed: int | None) -> torch.Generator:
    return torch.Generator().manual_seed(secrets.randbits(63) if seed is None else seed)


def room_for_reply(request: Conversation, prompt_tokens: int, max_seq_len: int) -> int:
    room = max_seq_len - prompt_tokens
    if room < 1:
        raise RequestError(f"take {prompt_tokens} tokens, and the limit is {max_seq_len}; shorten them", "messages")
    if (request.max_tokens or 0) > room:
        raise RequestError(f"the messages leave room for {room} of {max_seq_len} tokens; lower it", "max_tokens")
    return request.max_tokens or min(_DEFAULT_MAX_TOKENS, room)


class Reply:
    """Takes tokens and gives text, holding back half a character and what may become a stop text."""

    def __init__(self, tokenizer: Any, ends: Collection[int], limit: int, stops: Sequence[str] | None) -> None:
        self._tokenizer, self._ends, self._limit, self._stops = tokenizer, ends, limit, stops or ()
        self.tokens: list[int] = []
        self.text = ""
        self.finish_reason: str | None = None

    def add(self, token: int) -> str:
        """The text that this token settles."""
        self.tokens.append(token)
        ended = token in self._ends
        text = self._decode(self.tokens[:-1] if ended else self.tokens)
        cuts = [text.index(stop) for stop in self._stops if stop in text]
        if cuts or ended:
            self.finish_reason, text = "stop", text[: min(cuts, default=len(text))]
        elif len(self.tokens) >= self._limit:
            self.finish_reason = "length"
        else:
            text = self._settled(text)
        delta = text[len(self.text) :]
        self.text += delta
        return delta

    def settled_tokens(self) -> int:
        """How many tokens are certain to be no part of a stop text, leaving out the one that ended the reply."""
        count = len(self.tokens) - (self.finish_reason is not None)
        while self._stops and len(self._decode(self.tokens[:count])) > len(self.text):
            count -= 1
        return count

    def result(self, prompt_tokens: int) -> dict[str, Any]:
        usage = {"prompt_tokens": prompt_tokens, "completion_tokens": len(self.tokens)}
        return {"text": self.text, "finish_reason": self.finish_reason, "usage": usage}

    def _decode(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False))

    def _settled(self, text: str) -> str:
        text = text.rstrip("\N{REPLACEMENT CHARACTER}")
        for start in range(len(self.text), len(text)):
            if any(stop.startswith(text[start:]) for stop in self._stops):
                return text[:start]
        return text

"""Finds the prompts that a pipeline truncates, by watching its tokenizers. Many pipelines say nothing of it."""

import functools
import inspect
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from impasto.engine.pipeline.proxy_class import proxy_class
from impasto.utils.schema import listed

DIFFUSERS_LOG = "The following part of your input was truncated"


@dataclass(frozen=True)
class _Cut:
    text: str  # as it was tokenized, which may be cleaned or inside a template
    tokens: int
    kept: int
    is_models_limit: bool


class Truncations:
    """The texts that were truncated in one run."""

    def __init__(self) -> None:
        self._cuts: list[_Cut] = []
        self._max_sequence_length: int | None = None
        self._later_limit: int | None = None

    def watch(self, tokenizer: Any) -> Any:
        """Return a shallow copy of a tokenizer that reports to this object."""
        stock = tokenizer.__class__
        proxy: Any = object.__new__(_tokenizer_class(stock) if hasattr(tokenizer, "model_max_length") else stock)
        vars(proxy).update(vars(tokenizer), _truncations=self)
        return proxy

    def expect(self, pipeline: object, arguments: Mapping[str, Any]) -> None:
        """Note the arguments of the pipeline's call, with their defaults."""
        length = arguments.get("max_sequence_length")
        self._max_sequence_length = length if isinstance(length, int) else None
        template = getattr(pipeline, "prompt_template_encode_start_idx", None)
        pipeline_class: type = type(pipeline)
        if self._max_sequence_length and isinstance(template, int) and _cuts_embeddings(pipeline_class):
            self._later_limit = template + self._max_sequence_length

    def warnings(self, arguments: Mapping[str, Any]) -> list[str]:
        """Return one warning for each of the pipeline's text arguments that was truncated."""
        texts = {name: _letters(text) for name, text in arguments.items() if "prompt" in name and isinstance(text, str)}
        by_name: dict[str, dict[int, _Cut]] = {}
        for cut in sorted(self._cuts, key=lambda cut: cut.tokens):
            whole = _letters(cut.text)
            inside = [name for name, text in texts.items() if text and text in whole]
            by_name.setdefault(max(inside, key=lambda name: len(texts[name]), default="prompt"), {})[cut.kept] = cut
        return [self._describe(name, [cuts[kept] for kept in sorted(cuts)]) for name, cuts in by_name.items()]

    def note(self, tokenizer: Any, text: object, options: Mapping[str, Any], output: Any) -> None:
        """Check a call that may have truncated. Only a text that filled its limit is tokenized again."""
        limit: int = options.get("max_length") or tokenizer.model_max_length
        limit = min(limit, self._later_limit or limit)
        masks = output.get("attention_mask")
        if isinstance(text, str) and isinstance(masks, list) and not (masks and isinstance(masks[0], list)):
            masks = [masks]
        for row, each in enumerate(listed(text)):
            if not isinstance(each, str) or (masks is not None and _count(masks[row]) < limit):
                continue
            whole = tokenizer(each, add_special_tokens=options.get("add_special_tokens", True), verbose=False)
            if (tokens := len(whole["input_ids"])) > limit:
                self._cuts.append(_Cut(each, tokens, limit, limit == tokenizer.model_max_length))

    def _describe(self, name: str, cuts: list[_Cut]) -> str:
        counts = [f"from {cut.tokens} tokens to {cut.kept}" for cut in cuts]
        amount = counts[0] if len(cuts) == 1 else f"{' and '.join(counts)}, for different text encoders"
        length = self._max_sequence_length
        can_raise = length and any(
            cut.kept == length or (cut.kept > length and not cut.is_models_limit) for cut in cuts
        )
        remedy = "shorten it, or raise max_sequence_length if the model allows" if can_raise else "shorten it"
        return f"{name}: was truncated {amount}; {remedy}"


@functools.cache
def _tokenizer_class(stock: Any) -> type:
    @functools.wraps(stock.__call__)
    def call(self: Any, *args: object, **kwargs: Any) -> object:
        output = stock.__call__(self, *args, **kwargs)
        if kwargs.get("truncation") not in (None, False, "do_not_truncate") and isinstance(output, Mapping):
            self._truncations.note(self, args[0] if args else kwargs.get("text"), kwargs, output)
        return output

    return proxy_class(stock, {"__call__": call})


@functools.cache
def _cuts_embeddings(pipeline_class: Any) -> bool:
    """Whether a pipeline applies `max_sequence_length` to the embeddings, after it has dropped its template's."""
    with suppress(AttributeError, OSError, TypeError):
        return "[:, :max_sequence_length]" in inspect.getsource(pipeline_class.encode_prompt)
    return False


def _count(mask: Any) -> int:
    return int(sum(mask) if isinstance(mask, list) else mask.sum())


def _letters(text: str) -> str:
    """Return what is left of a text by any of the pipelines' ways of cleaning it."""
    return re.sub(r"[\W_]+", "", text).lower()

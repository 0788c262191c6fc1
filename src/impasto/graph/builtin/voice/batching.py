"""Continuous batching for a causal language model: requests join and leave at any token.

transformers' own manager runs on a CPU too, but it draws a whole batch's tokens from the global generator and takes no
seed for a request, so a sampled reply would depend on the requests beside it.
"""

import threading
from collections import deque
from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn.functional import pad
from transformers import DynamicCache

from impasto.errors import CancelledError, GenerationError, one_line
from impasto.graph.builtin.pretrained import cache_keyword


@dataclass(eq=False)
class Row:
    """One request. `pick(logits, tokens so far)` chooses its next token; `tokens` grows from the prompt to `limit`."""

    tokens: list[int]
    limit: int
    ends: frozenset[int]
    pick: Callable[[torch.Tensor, list[int]], int]
    cancelled: threading.Event = field(default_factory=threading.Event)
    unread: deque[int | Exception] = field(default_factory=deque)
    over: bool = False


class Batcher:
    """Has no thread of its own: whichever request lacks a token steps the batch for all."""

    def __init__(self, model: Any, capacity: float) -> None:
        self._model, self._capacity = model, capacity
        self._keyword = cache_keyword(model)
        self._changed = threading.Condition()
        self._stepping = False
        self._waiting: deque[Row] = deque()
        self._rows: list[Row] = []
        self._cache: Any = None  # a line for each of the rows, padded on the left

    def generate(self, row: Row) -> Generator[int, None, None]:
        """The row's new tokens. Closing this takes the row out of the batch."""
        self._waiting.append(row)
        try:
            while self._await_token(row):
                if isinstance(token := row.unread.popleft(), Exception):
                    raise token
                yield token
        finally:
            row.over = True
            with self._changed:
                self._changed.wait_for(lambda: not self._stepping or not all(other.over for other in self._rows))
                if not self._stepping and all(other.over for other in self._rows):
                    self._rows, self._cache = [], None

    def _await_token(self, row: Row) -> bool:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: row.unread or not self._stepping)
                if row.cancelled.is_set():
                    raise CancelledError("the request was cancelled")
                if row.unread or row.over:
                    return bool(row.unread)
                self._stepping = True
            try:
                self._step()
            finally:
                with self._changed:
                    self._stepping = False
                    self._changed.notify_all()

    @torch.inference_mode()
    def _step(self) -> None:
        try:
            self._drop_finished()
            if self._rows:
                self._decode()
        except Exception as error:
            for row in self._rows:
                _fail(row, error)
            self._rows, self._cache = [], None
        while self._waiting and (self._waiting[0].over or self._has_room(self._waiting[0])):
            row = self._waiting.popleft()
            try:
                if not row.over:
                    self._join(row)
            except Exception as error:
                _fail(row, error)

    def _has_room(self, row: Row) -> bool:
        """Padding makes every line as long as the longest."""
        rows = [*self._rows, row]
        return not self._rows or len(rows) * max(each.limit for each in rows) <= self._capacity

    def _drop_finished(self) -> None:
        kept = [index for index, row in enumerate(self._rows) if not row.over]
        if len(kept) == len(self._rows):
            return
        self._rows = [self._rows[index] for index in kept]
        width = max((len(row.tokens) - 1 for row in self._rows), default=0)
        for layer in self._cache.layers:
            layer.keys, layer.values = layer.keys[kept, :, -width:], layer.values[kept, :, -width:]

    def _decode(self) -> None:
        device, width = self._model.device, self._cache.get_seq_length()
        last = torch.tensor([row.tokens[-1:] for row in self._rows], device=device)
        positions = torch.tensor([[len(row.tokens) - 1] for row in self._rows], device=device)
        mask = torch.arange(width + 1, device=device) >= width - positions
        logits = self._forward(self._cache, input_ids=last, position_ids=positions, attention_mask=mask.long())
        for row, scores in zip(self._rows, logits, strict=True):
            _advance(row, scores)

    def _join(self, row: Row) -> None:
        cache = DynamicCache()
        logits = self._forward(cache, input_ids=torch.tensor([row.tokens], device=self._model.device))
        if self._rows:  # into the new cache, so that a failure here leaves the batch whole
            for old, new in zip(self._cache.layers, cache.layers, strict=True):
                new.keys, new.values = _stack(old.keys, new.keys), _stack(old.values, new.values)
        self._rows, self._cache = [*self._rows, row], cache
        _advance(row, logits[0])

    def _forward(self, cache: Any, **inputs: torch.Tensor) -> torch.Tensor:
        output = self._model(**inputs, **{self._keyword: cache}, use_cache=True, logits_to_keep=1)
        logits: torch.Tensor = output.logits[:, -1].cpu()
        return logits


def _stack(*blocks: torch.Tensor) -> torch.Tensor:
    width = max(block.shape[2] for block in blocks)
    return torch.cat([pad(block, (0, 0, width - block.shape[2], 0)) for block in blocks])


def _advance(row: Row, logits: torch.Tensor) -> None:
    try:
        token = row.pick(logits, row.tokens)
    except Exception as error:
        return _fail(row, error)
    row.tokens.append(token)
    row.unread.append(token)
    if token in row.ends or len(row.tokens) >= row.limit:
        row.over = True


def _fail(row: Row, error: Exception) -> None:
    row.unread.append(GenerationError(f"the chat model failed: {one_line(error)}"))
    row.over = True

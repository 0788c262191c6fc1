"""The chat model of the voice graph, with continuous batching: requests join and leave the batch at any token.

transformers' own batching manager runs on a CPU too, but it samples a whole batch from the global generator and takes
no per-request seed, so a sampled reply would depend on the requests beside it.
"""

import threading
from collections import deque
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial

import jinja2
import torch
from torch.nn.functional import pad
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache, PreTrainedModel

from impasto.errors import CancelledError, GenerationError, ModelError, RequestError, one_line
from impasto.graph.builtin.conversation import Conversation, TextPart
from impasto.graph.builtin.ends import Data
from impasto.graph.builtin.pretrained import cache_keyword, kv_cache_capacity, load_model, loading
from impasto.graph.builtin.tokens import Detokenizer, SamplingParams, resolve_max_tokens, seeded_generator
from impasto.options import Precision


class ChatModel:
    """A transformers causal language model that streams its replies, with continuous batching."""

    def __init__(
        self,
        model_path: str,
        device: str = "cpu",
        precision: Precision | None = None,
        max_seq_len: int | None = None,
        mem_fraction_static: float | None = None,
    ) -> None:
        with loading(model_path):
            self.tokenizer = AutoTokenizer.from_pretrained(model_path, trust_remote_code=False)
        if not self.tokenizer.chat_template:
            raise ModelError(f"{model_path} has no chat template; give a chat or instruct model")
        self.model = load_model(AutoModelForCausalLM, model_path, device, precision)
        config = self.model.config.get_text_config()
        if others := set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}:
            raise ModelError(f"{model_path} has {min(others)} layers, which cannot be batched; give another chat model")
        context = getattr(config, "max_position_embeddings", None) or max_seq_len or 4096
        if (max_seq_len or 0) > context:
            raise RequestError(f"is over the {context} tokens that {model_path} can read; lower it", "max_seq_len")
        capacity = kv_cache_capacity(self.model, config, mem_fraction_static)
        self.max_seq_len = int(min(max_seq_len or context, capacity))
        eos = self.model.generation_config.eos_token_id
        eos = self.tokenizer.eos_token_id if eos is None else eos
        self._eos_tokens = frozenset(eos if isinstance(eos, list) else [eos])
        self._batcher = ContinuousBatcher(self.model, capacity)
        list(self._batcher.generate(Sequence([0, 0], 4, frozenset(), lambda logits, seen: 0)))  # warm-up

    def generate(self, request: Conversation, cancelled: threading.Event) -> Generator[Data, None, Data]:
        prompt = self._prompt(request)
        max_tokens = resolve_max_tokens(request, len(prompt), self.max_seq_len)
        sampling = SamplingParams.from_request(request, self.model.generation_config)
        sample = partial(sampling.sample, generator=seeded_generator(request.seed))
        detokenizer = Detokenizer(self.tokenizer, self._eos_tokens, max_tokens, request.stop)
        sequence = Sequence(list(prompt), len(prompt) + max_tokens, self._eos_tokens, sample, cancelled)
        with closing(self._batcher.generate(sequence)) as tokens:
            while detokenizer.finish_reason is None:
                if delta := detokenizer.add(next(tokens)):
                    yield {"text": delta}
        return detokenizer.result(len(prompt))

    def _prompt(self, request: Conversation) -> list[int]:
        messages = []
        for message in request.messages or ():
            texts = [part.text for part in message.content if isinstance(part, TextPart) and part.text]
            messages.append({"role": message.role, "content": "\n".join(texts)})
        try:
            return list(self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False))
        except jinja2.TemplateError as error:
            raise RequestError(f"the model's chat template refuses them ({one_line(error)})", "messages") from error


@dataclass(eq=False)
class Sequence:
    """The generation state of one request."""

    tokens: list[int]  # the prompt, and then what was generated
    max_length: int
    eos_tokens: frozenset[int]
    sample: Callable[[torch.Tensor, list[int]], int]  # (logits, tokens so far) -> next token
    cancelled: threading.Event = field(default_factory=threading.Event)
    unread: deque[int | Exception] = field(default_factory=deque)
    finished: bool = False


class ContinuousBatcher:
    """Runs sequences in one batch. It has no thread: whichever request needs a token steps the whole batch."""

    def __init__(self, model: PreTrainedModel, capacity: float) -> None:
        self._model, self._capacity = model, capacity
        self._cache_keyword = cache_keyword(model)
        self._changed = threading.Condition()
        self._stepping = False
        self._waiting: deque[Sequence] = deque()
        self._running: list[Sequence] = []
        self._cache = DynamicCache()  # one row for each running sequence, padded on the left

    def generate(self, seq: Sequence) -> Generator[int, None, None]:
        """Yield a sequence's new tokens. Closing the generator removes the sequence from the batch."""
        self._waiting.append(seq)
        try:
            while self._await_token(seq):
                if isinstance(token := seq.unread.popleft(), Exception):
                    raise token
                yield token
        finally:
            seq.finished = True
            with self._changed:
                self._changed.wait_for(lambda: not self._stepping or not all(other.finished for other in self._running))
                if not self._stepping and all(other.finished for other in self._running):
                    self._running, self._cache = [], DynamicCache()

    def _await_token(self, seq: Sequence) -> bool:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: seq.unread or not self._stepping)
                if seq.cancelled.is_set():
                    raise CancelledError("the request was cancelled")
                if seq.unread or seq.finished:
                    return bool(seq.unread)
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
            if self._running:
                self._decode()
        except Exception as error:
            for seq in self._running:
                _fail(seq, error)
            self._running, self._cache = [], DynamicCache()
        while self._waiting and (self._waiting[0].finished or self._fits(self._waiting[0])):
            seq = self._waiting.popleft()
            try:
                if not seq.finished:
                    self._prefill(seq)
            except Exception as error:
                _fail(seq, error)

    def _fits(self, seq: Sequence) -> bool:
        """Whether the KV cache can take `seq` too, given that every row is padded to the longest."""
        batch = [*self._running, seq]
        return not self._running or len(batch) * max(each.max_length for each in batch) <= self._capacity

    def _drop_finished(self) -> None:
        kept = [index for index, seq in enumerate(self._running) if not seq.finished]
        if len(kept) == len(self._running):
            return
        self._running = [self._running[index] for index in kept]
        width = max((len(seq.tokens) - 1 for seq in self._running), default=0)
        for layer in self._cache.layers:
            layer.keys, layer.values = layer.keys[kept, :, -width:], layer.values[kept, :, -width:]

    def _decode(self) -> None:
        device, width = self._model.device, self._cache.get_seq_length()
        last = torch.tensor([seq.tokens[-1:] for seq in self._running], device=device)
        positions = torch.tensor([[len(seq.tokens) - 1] for seq in self._running], device=device)
        mask = torch.arange(width + 1, device=device) >= width - positions
        logits = self._forward(self._cache, input_ids=last, position_ids=positions, attention_mask=mask.long())
        for seq, scores in zip(self._running, logits, strict=True):
            _advance(seq, scores)

    def _prefill(self, seq: Sequence) -> None:
        cache = DynamicCache()
        logits = self._forward(cache, input_ids=torch.tensor([seq.tokens], device=self._model.device))
        if self._running:  # into the new cache, so that a failure here leaves the batch intact
            for old, new in zip(self._cache.layers, cache.layers, strict=True):
                new.keys = _concat_left_padded(old.keys, new.keys)
                new.values = _concat_left_padded(old.values, new.values)
        self._running, self._cache = [*self._running, seq], cache
        _advance(seq, logits[0])

    def _forward(self, cache: DynamicCache, **inputs: torch.Tensor) -> torch.Tensor:
        output = self._model(**inputs, **{self._cache_keyword: cache}, use_cache=True, logits_to_keep=1)
        logits: torch.Tensor = output.logits[:, -1].cpu()
        return logits


def _concat_left_padded(*blocks: torch.Tensor) -> torch.Tensor:
    width = max(block.shape[2] for block in blocks)
    return torch.cat([pad(block, (0, 0, width - block.shape[2], 0)) for block in blocks])


def _advance(seq: Sequence, logits: torch.Tensor) -> None:
    try:
        token = seq.sample(logits, seq.tokens)
    except Exception as error:
        return _fail(seq, error)
    seq.tokens.append(token)
    seq.unread.append(token)
    if token in seq.eos_tokens or len(seq.tokens) >= seq.max_length:
        seq.finished = True


def _fail(seq: Sequence, error: Exception) -> None:
    seq.unread.append(GenerationError(f"the chat model failed: {one_line(error)}"))
    seq.finished = True

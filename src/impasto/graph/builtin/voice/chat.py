"""The stage that writes the reply."""

from collections.abc import Generator
from contextlib import closing
from functools import partial
from threading import Event
from typing import Any

import jinja2
from transformers import AutoModelForCausalLM, AutoTokenizer

from impasto.errors import ModelError, RequestError, one_line
from impasto.graph.builtin.conversation import Conversation, Text
from impasto.graph.builtin.pretrained import cache_capacity, load, loading
from impasto.graph.builtin.tokens import Reply, Sampling, room_for_reply, seeded
from impasto.graph.builtin.voice.batching import Batcher, Row
from impasto.options import Precision


class Chat:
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
        self.model = load(AutoModelForCausalLM, model_path, device, precision)
        config = self.model.config.get_text_config()
        if others := set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}:
            raise ModelError(f"{model_path} has {min(others)} layers, which cannot be batched; give another chat model")
        context = getattr(config, "max_position_embeddings", None) or max_seq_len or 4096
        if (max_seq_len or 0) > context:
            raise RequestError(f"is over the {context} tokens that {model_path} can read; lower it", "max_seq_len")
        capacity = cache_capacity(self.model, config, mem_fraction_static)
        self.max_seq_len = int(min(max_seq_len or context, capacity))
        ends = self.model.generation_config.eos_token_id
        ends = self.tokenizer.eos_token_id if ends is None else ends
        self._ends = frozenset(ends if isinstance(ends, list) else [ends])
        self._batcher = Batcher(self.model, capacity)
        list(self._batcher.generate(Row([0, 0], 4, frozenset(), lambda logits, seen: 0)))  # warms up

    def answer(self, request: Conversation, cancelled: Event) -> Generator[dict[str, str], None, dict[str, Any]]:
        prompt = self._prompt(request)
        limit = room_for_reply(request, len(prompt), self.max_seq_len)
        pick = partial(Sampling.of(request, self.model.generation_config).pick, generator=seeded(request.seed))
        reply = Reply(self.tokenizer, self._ends, limit, request.stop)
        row = Row(list(prompt), len(prompt) + limit, self._ends, pick, cancelled)
        with closing(self._batcher.generate(row)) as tokens:
            while reply.finish_reason is None:
                if delta := reply.add(next(tokens)):
                    yield {"text": delta}
        return reply.result(len(prompt))

    def _prompt(self, request: Conversation) -> list[int]:
        messages = [
            {
                "role": message.role,
                "content": "\n".join(p.text for p in message.content if isinstance(p, Text) and p.text),
            }
            for message in request.messages or ()
        ]
        try:
            return list(self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False))
        except jinja2.TemplateError as error:
            raise RequestError(f"the model's chat template refuses them ({one_line(error)})", "messages") from error

"""The thinker, Qwen3-Omni's language model, which reads text, images and audio and writes the reply."""

import os
import threading
from collections.abc import Generator
from typing import TypedDict

import numpy as np
import torch
from PIL import Image
from transformers import BatchFeature, DynamicCache, Qwen3OmniMoeProcessor, WhisperFeatureExtractor

from impasto.errors import CancelledError, RequestError, one_line
from impasto.graph.api import Context, stage
from impasto.graph.builtin.audio import Samples, resample
from impasto.graph.builtin.conversation import AudioPart, Conversation, ImagePart, TextPart
from impasto.graph.builtin.ends import Data
from impasto.graph.builtin.pretrained import cache_keyword, kv_cache_capacity, loading
from impasto.graph.builtin.qwen_omni.submodels import KVCacheBudget, load_submodel
from impasto.graph.builtin.tokens import Detokenizer, SamplingParams, resolve_max_tokens, seeded_generator
from impasto.options import Precision

_MEDIA_TOKENS = ("image", "audio", "video", "vision_bos", "vision_eos", "audio_bos", "audio_eos")
_AUDIO_TOKENS_PER_SECOND = 13


class TalkerPrompt(TypedDict):
    """What the talker needs of the thinker's prompt, on the CPU."""

    tokens: torch.Tensor  # the ids of the user's turns
    states: torch.Tensor  # for each of those, its embedding, or for media a middle layer's hidden state
    is_media: torch.Tensor
    header: torch.Tensor  # the embeddings of the assistant turn's header
    tts_tokens: torch.Tensor  # the embeddings of the TTS BOS, EOS and pad tokens
    media_sizes: dict[str, torch.Tensor]


class Thinker:
    """The stage that generates replies one token at a time, with a separate KV cache for each request."""

    def __init__(
        self,
        model_path: str,
        device: str = "cpu",
        precision: Precision | None = None,
        max_seq_len: int | None = None,
        mem_fraction_static: float | None = None,
    ) -> None:
        model_path = os.path.expanduser(model_path)
        with loading(model_path):
            self._processor = Qwen3OmniMoeProcessor.from_pretrained(model_path)
        self.model, self._config = load_submodel("thinker", model_path, device, precision)
        # A long prompt's logits would take gigabytes, and the model has no `logits_to_keep`.
        self.model.lm_head.register_forward_pre_hook(lambda _, args: args[0][:, -1:])
        text = self.model.config.text_config
        if (max_seq_len or 0) > (context := text.max_position_embeddings):
            raise RequestError(f"is over the {context} tokens that {model_path} can read; lower it", "max_seq_len")
        self._budget = KVCacheBudget(kv_cache_capacity(self.model, text, mem_fraction_static))
        self._max_seq_len = int(min(max_seq_len or context, self._budget.tokens))
        self._cache_keyword = cache_keyword(self.model)
        self._lock = threading.Lock()  # requests interleave, one token at a time
        self._warm_up()

    @stage(concurrency=8)
    def __call__(self, payload: Data, context: Context) -> Generator[Data, None, Data]:
        return (yield from self.generate(Conversation.parse(payload["request"]), context.cancelled))

    def generate(self, request: Conversation, cancelled: threading.Event) -> Generator[Data, None, Data]:
        """Yield {"text"} chunks. For a spoken reply, also yield the talker's {"prompt"} and tokens' {"embedding"}."""
        inputs = self._inputs(request)
        prompt = inputs["input_ids"][0].tolist()
        max_tokens = resolve_max_tokens(request, len(prompt), self._max_seq_len)
        detokenizer = Detokenizer(self._processor.tokenizer, [self._config.im_end_token_id], max_tokens, request.stop)
        sampling = SamplingParams.from_request(request, self.model.generation_config)
        generator = seeded_generator(request.seed)
        with self._budget.reserve(len(prompt) + max_tokens, cancelled):
            cache, positions, sent = DynamicCache(), self._positions(inputs), 0
            logits, hidden = self._forward(cache, **inputs, position_ids=positions, output_hidden_states=request.speaks)
            if request.speaks:
                yield {"prompt": self._talker_prompt(inputs, hidden)}
            del hidden
            while not cancelled.is_set():
                token = sampling.sample(logits, prompt + detokenizer.tokens, generator)
                if delta := detokenizer.add(token):
                    yield {"text": delta}
                if request.speaks and sent < (stable := detokenizer.stable_token_count()):
                    yield {"embedding": self._embed(detokenizer.tokens[sent:stable])}
                    sent = stable
                if detokenizer.finish_reason:
                    return detokenizer.result(len(prompt))
                positions = positions[..., -1:] + 1
                logits, _ = self._forward(cache, input_ids=self._tensor([[token]]), position_ids=positions)
        raise CancelledError("the request was cancelled")

    def _inputs(self, request: Conversation) -> dict[str, torch.Tensor]:
        _validate_messages(self._processor, request, self._max_seq_len)
        features = _preprocess(self._processor, request)
        return dict(features.to(self.model.device, self.model.dtype))  # casts only the floating-point tensors

    def _positions(self, inputs: dict[str, torch.Tensor]) -> torch.Tensor:
        """Compute the position ids here, as the model would store one request's RoPE offset on itself."""
        # get_rope_index adds CPU tensors to its inputs, so it has to run on the CPU.
        positions: torch.Tensor = self.model.get_rope_index(
            inputs["input_ids"].cpu(), **_media_sizes(inputs), attention_mask=inputs["attention_mask"].cpu()
        )[0]
        return positions.to(self.model.device)

    @torch.inference_mode()
    def _forward(self, cache: DynamicCache, **inputs: object) -> tuple[torch.Tensor, list[torch.Tensor]]:
        with self._lock:
            # Not `model.model`, which in transformers 5.17 is the text model alone and ignores the media.
            output = self.model(**inputs, **{self._cache_keyword: cache}, use_cache=True)
            return output.logits[0, -1], output.hidden_states

    def _talker_prompt(self, inputs: dict[str, torch.Tensor], hidden: list[torch.Tensor]) -> TalkerPrompt:
        config, tokens = self._config, inputs["input_ids"][0]
        starts = (tokens == config.im_start_token_id).nonzero()[:, 0].tolist()
        user = torch.zeros_like(tokens, dtype=torch.bool)
        for start, end in zip(starts, [*starts[1:], len(tokens)], strict=True):
            user[start:end] = tokens[start + 1] == config.user_token_id
        media = torch.isin(tokens, self._tensor([self.model.config.audio_token_id, self.model.config.image_token_id]))
        states = torch.where(media[:, None], hidden[config.talker_config.accept_hidden_layer][0], hidden[0][0])
        return TalkerPrompt(
            tokens=tokens[user].cpu(),
            states=states[user].cpu(),
            is_media=media[user].cpu(),
            header=states[starts[-1] :].cpu(),
            tts_tokens=self._embed([config.tts_bos_token_id, config.tts_eos_token_id, config.tts_pad_token_id]),
            media_sizes=_media_sizes(inputs),
        )

    def _embed(self, tokens: list[int]) -> torch.Tensor:
        embeddings: torch.Tensor = self.model.get_input_embeddings()(self._tensor(tokens)).cpu()
        return embeddings

    def _tensor(self, values: list[int] | list[list[int]]) -> torch.Tensor:
        return torch.tensor(values, device=self.model.device)

    def _warm_up(self) -> None:
        audio = {"type": "audio", "samples": np.zeros(1600, np.float32), "rate": 16000}
        image = {"type": "image", "pixels": np.zeros((64, 64, 3), np.uint8)}
        inputs = self._inputs(Conversation.parse({"messages": [{"role": "user", "content": [audio, image]}]}))
        self._forward(DynamicCache(), **inputs, position_ids=self._positions(inputs))


def _media_sizes(inputs: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Return the sizes of the images and audio clips, on the CPU, as keyword arguments for `get_rope_index`."""
    sizes = {"image_grid_thw": inputs["image_grid_thw"].cpu()} if "image_grid_thw" in inputs else {}
    if "feature_attention_mask" in inputs:
        sizes["audio_seqlens"] = inputs["feature_attention_mask"].sum(-1).cpu()
    return sizes


def _preprocess(processor: Qwen3OmniMoeProcessor, request: Conversation) -> BatchFeature:
    messages = []
    for message in request.messages or ():
        content = [part.given() if isinstance(part, TextPart) else {"type": part.type} for part in message.content]
        messages.append({"role": message.role, "content": content})
    text = processor.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    audio = [_resampled(part, processor.feature_extractor) for part in request.parts if isinstance(part, AudioPart)]
    images = [Image.fromarray(part.pixels) for part in request.parts if isinstance(part, ImagePart)]
    try:
        return processor(text=text, audio=audio or None, images=images or None, return_tensors="pt")
    except ValueError as error:
        raise RequestError(f"the model cannot read them ({one_line(error)}); change them", "messages") from error


def _validate_messages(processor: Qwen3OmniMoeProcessor, request: Conversation, max_seq_len: int) -> None:
    media_tokens = [getattr(processor, f"{name}_token") for name in _MEDIA_TOKENS]
    for message in request.messages or ():
        for part in message.content:
            if not isinstance(part, TextPart) and message.role != "user":
                raise RequestError(f"a {message.role} message holds {part.type}; move it to a user's", "messages")
            if isinstance(part, TextPart) and (found := [token for token in media_tokens if token in part.text]):
                raise RequestError(f"{found[0]} marks media for this model; take it out of the text", "messages")
    seconds = sum(part.seconds for part in request.parts if isinstance(part, AudioPart))
    if seconds * _AUDIO_TOKENS_PER_SECOND > max_seq_len:
        limit = max_seq_len // _AUDIO_TOKENS_PER_SECOND
        raise RequestError(f"hold {seconds:.0f} seconds of audio, and the limit is {limit}; shorten them", "messages")


def _resampled(clip: AudioPart, extractor: WhisperFeatureExtractor) -> Samples:
    samples = resample(clip.samples, clip.rate, extractor.sampling_rate)
    return np.pad(samples, (0, max(0, extractor.n_fft - len(samples))))  # the STFT needs one whole window

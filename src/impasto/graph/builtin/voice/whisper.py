"""Speech to text with a Whisper model."""

from threading import Event
from typing import Any

import numpy as np
import torch
from transformers import AutoConfig, WhisperForConditionalGeneration, WhisperProcessor
from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

from impasto.errors import CancelledError, ModelError, RequestError
from impasto.graph.builtin.conversation import Conversation, Sound
from impasto.graph.builtin.pretrained import hushed, load, loading
from impasto.graph.builtin.sound import Samples, resample
from impasto.options import Precision

_SILENCE = 1e-3  # -60 dB. Whisper makes up words for silence.

Segment = tuple[float, float, str]


class Whisper:
    def __init__(self, name: str, device: str = "cpu", precision: Precision | None = None) -> None:
        with loading(name):
            if (kind := AutoConfig.from_pretrained(name, trust_remote_code=False).model_type) != "whisper":
                raise ModelError(f"{name} is a {kind} model; give a Whisper model for speech to text")
            processor = WhisperProcessor.from_pretrained(name)
        self._tokenizer, self._extractor = processor.tokenizer, processor.feature_extractor
        self._model = load(WhisperForConditionalGeneration, name, device, precision)
        config = self._model.generation_config
        config.forced_decoder_ids = None  # each request names its language
        self._multilingual = bool(getattr(config, "is_multilingual", False))
        self._languages = {id: token[2:-2] for token, id in config.lang_to_id.items()} if self._multilingual else {}
        with hushed(), torch.inference_mode():  # warms up
            self._model.generate(**self._inputs(np.zeros(1600, np.float32)), max_new_tokens=2)

    @torch.inference_mode()
    def transcribe(self, sound: Sound, request: Conversation, cancelled: Event) -> dict[str, Any]:
        def check(*_: Any, **__: Any) -> bool:
            if cancelled.is_set():
                raise CancelledError("the request was cancelled")
            return False

        language = self._language(request.language)
        temperature = request.temperature if request.task == "transcribe" else None
        options: dict[str, Any] = {"prompt_ids": self._prompt(request.prompt), "temperature": temperature or 0.0}
        rate = self._extractor.sampling_rate
        samples = resample(sound.samples, sound.rate, rate)
        loud = np.abs(samples) >= _SILENCE
        segments: list[Segment] = []
        if loud.any():
            skipped = max(0, int(loud.argmax()) - rate // 2)
            options["stopping_criteria"] = [check]
            language, found = self._decode(samples[skipped:], language, bool(request.timestamps), options)
            for start, end, text in found:
                start, end = (min(edge + skipped / rate, sound.seconds) for edge in (start, end))
                if text.strip() and loud[max(0, int((start - 1) * rate)) : int((end + 1) * rate)].any():
                    segments.append((round(start, 3), round(end, 3), text))
        result: dict[str, Any] = {
            "text": "".join(text for *_, text in segments).strip(),
            "language": language,
            "duration": sound.seconds,
        }
        if request.timestamps:
            result["segments"] = [{"start": start, "end": end, "text": text.strip()} for start, end, text in segments]
        return result

    def _decode(
        self, samples: Samples, language: str | None, timed: bool, options: dict[str, Any]
    ) -> tuple[str, list[Segment]]:
        inputs = self._inputs(samples)
        in_one_pass = not timed and len(samples) <= self._extractor.n_samples
        if in_one_pass:  # finding the language then costs no second run of the encoder
            inputs = {"encoder_outputs": self._model.get_encoder()(inputs["input_features"])}
        if language is None:
            heard = self._model.detect_language(inputs.get("input_features"), inputs.get("encoder_outputs"))
            language = self._languages[int(heard[0])]
        if self._multilingual:
            options = options | {"language": language, "task": "transcribe"}
        if in_one_pass:
            tokens = self._model.generate(**inputs, **options, return_timestamps=False, force_unique_generate_call=True)
            return language, [(0.0, len(samples) / self._extractor.sampling_rate, self._text(tokens[0]))]
        output = self._model.generate(**inputs, **options, return_timestamps=True, return_segments=True)
        return language, [(float(s["start"]), float(s["end"]), self._text(s["tokens"])) for s in output["segments"][0]]

    def _text(self, tokens: torch.Tensor) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False))

    def _inputs(self, samples: Samples) -> dict[str, Any]:
        long = len(samples) > self._extractor.n_samples
        features = self._extractor(
            samples,
            sampling_rate=self._extractor.sampling_rate,
            return_tensors="pt",
            return_attention_mask=True,
            truncation=False,
            padding="longest" if long else "max_length",
        )
        return dict(features.to(self._model.device, self._model.dtype))

    def _language(self, asked: str | None) -> str | None:
        known = set(self._languages.values()) or {"en"}
        if asked is None:
            return None if self._multilingual else "en"
        code: str = TO_LANGUAGE_CODE.get(asked.lower(), asked.lower().replace("_", "-").split("-")[0])
        if code not in known:
            raise RequestError(f"this model does not know {asked}; give a code such as en, or drop it", "language")
        return code

    def _prompt(self, text: str | None) -> torch.Tensor | None:
        if not text:
            return None
        try:
            tokens: torch.Tensor = self._tokenizer.get_prompt_ids(text, return_tensors="pt")
        except ValueError as error:
            raise RequestError("holds one of the model's special tokens; take it out", "prompt") from error
        if len(tokens) > (limit := self._model.config.max_target_positions // 2):
            raise RequestError(f"takes {len(tokens)} tokens, and the limit is {limit}; shorten it", "prompt")
        return tokens.to(self._model.device)

"""Speech to text with a Whisper model."""

from threading import Event
from typing import Any

import numpy as np
import torch
from transformers import AutoConfig, WhisperForConditionalGeneration, WhisperProcessor
from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

from impasto.errors import CancelledError, ModelError, RequestError
from impasto.graph.builtin.audio import Samples, resample
from impasto.graph.builtin.conversation import AudioPart, Conversation
from impasto.graph.builtin.pretrained import load_model, loading, quiet_transformers
from impasto.graph.builtin.voice.whisper_scores import WindowScores
from impasto.options import Precision

_SILENCE = 1e-3  # -60 dB. Whisper hallucinates words in silence.

Segment = dict[str, Any]  # as in the conversation contract


class Whisper:
    """A Whisper model that transcribes recordings of any length, and drops what it makes up for silence."""

    def __init__(self, name: str, device: str = "cpu", precision: Precision | None = None) -> None:
        with loading(name):
            if (model_type := AutoConfig.from_pretrained(name, trust_remote_code=False).model_type) != "whisper":
                raise ModelError(f"{name} is a {model_type} model; give a Whisper model for speech to text")
            processor = WhisperProcessor.from_pretrained(name)
        self._tokenizer, self._extractor = processor.tokenizer, processor.feature_extractor
        self._model = load_model(WhisperForConditionalGeneration, name, device, precision)
        config = self._model.generation_config
        config.forced_decoder_ids = None  # each request names its language
        self._multilingual = bool(getattr(config, "is_multilingual", False))
        self._languages = {id: token[2:-2] for token, id in config.lang_to_id.items()} if self._multilingual else {}
        with quiet_transformers(), torch.inference_mode():  # warm-up
            self._model.generate(**self._inputs(np.zeros(1600, np.float32)), max_new_tokens=2)

    @torch.inference_mode()
    def transcribe(self, clip: AudioPart, request: Conversation, cancelled: Event) -> dict[str, object]:
        def stop_if_cancelled(*_: object, **__: object) -> bool:
            if cancelled.is_set():
                raise CancelledError("the request was cancelled")
            return False

        language = self._language(request.language)
        temperature = request.temperature if request.task == "transcribe" else None
        options: dict[str, Any] = {"prompt_ids": self._prompt(request.prompt), "temperature": temperature or 0.0}
        rate = self._extractor.sampling_rate
        samples = resample(clip.samples, clip.rate, rate)
        loud = np.abs(samples) >= _SILENCE
        segments: list[Segment] = []
        if loud.any():
            skipped = max(0, int(loud.argmax()) - rate // 2)
            options["stopping_criteria"] = [stop_if_cancelled]
            language, found = self._decode(samples[skipped:], language, bool(request.timestamps), options)
            for part in found:
                start, end = (min(part[edge] + skipped / rate, clip.seconds) for edge in ("start", "end"))
                if part["text"].strip() and loud[max(0, int((start - 1) * rate)) : int((end + 1) * rate)].any():
                    seek = part["seek"] + skipped // self._extractor.hop_length
                    segments.append(part | {"start": round(start, 3), "end": round(end, 3), "seek": seek})
        result: dict[str, object] = {
            "text": "".join(part["text"] for part in segments).strip(),
            "language": language,
            "duration": clip.seconds,
        }
        if request.timestamps:
            result["segments"] = [part | {"text": part["text"].strip()} for part in segments]
        return result

    def _decode(
        self, samples: Samples, language: str | None, timestamps: bool, options: dict[str, Any]
    ) -> tuple[str, list[Segment]]:
        inputs = self._inputs(samples)
        in_one_pass = not timestamps and len(samples) <= self._extractor.n_samples
        if in_one_pass:  # language detection and decoding share one run of the encoder
            inputs = {"encoder_outputs": self._model.get_encoder()(inputs["input_features"])}
        if language is None:
            detected = self._model.detect_language(inputs.get("input_features"), inputs.get("encoder_outputs"))
            language = self._languages[int(detected[0])]
        if self._multilingual:
            options = options | {"language": language, "task": "transcribe"}
        if in_one_pass:
            tokens = self._model.generate(**inputs, **options, return_timestamps=False, force_unique_generate_call=True)
            end = len(samples) / self._extractor.sampling_rate
            return language, [{"start": 0.0, "end": end, "text": self._text(tokens[0]), "seek": 0}]
        return language, self._timed_segments(inputs | options)

    def _timed_segments(self, arguments: dict[str, Any]) -> list[Segment]:
        scores = WindowScores(self._model.generation_config)
        arguments = arguments | {
            "monitor_progress": scores.on_window,
            "logits_processor": [scores.on_scores],
            "stopping_criteria": [*arguments["stopping_criteria"], scores.on_token],
        }
        with self._model.register_forward_hook(scores.on_forward, with_kwargs=True):
            output = self._model.generate(**arguments, return_timestamps=True, return_segments=True)
        frame_rate, segments = self._extractor.sampling_rate / self._extractor.hop_length, []
        for part in output["segments"][0]:
            start, end, tokens = float(part["start"]), float(part["end"]), part["tokens"]
            segment = {"start": start, "end": end, "text": self._text(tokens), "tokens": tokens.tolist()}
            segments.append(segment | scores.of(part["result"], round(start * frame_rate)))
        return segments

    def _text(self, tokens: torch.Tensor) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False))

    def _inputs(self, samples: Samples) -> dict[str, torch.Tensor]:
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

    def _language(self, requested: str | None) -> str | None:
        known = set(self._languages.values()) or {"en"}
        if requested is None:
            return None if self._multilingual else "en"
        code: str = TO_LANGUAGE_CODE.get(requested.lower(), requested.lower().replace("_", "-").split("-")[0])
        if code not in known:
            raise RequestError(f"this model does not know {requested}; give a code such as en, or drop it", "language")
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

"""Decodes the media of a request, in its fields and its extras, into the values that the pipeline's arguments take."""

import dataclasses
import os
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image

from impasto.errors import RequestError
from impasto.media.audio import has_audio, read_audio_input
from impasto.media.image import read_image, read_mask
from impasto.media.opening import MAX_IMAGE_BYTES
from impasto.media.sniff import kind_of
from impasto.media.tensors import read_tensor
from impasto.media.video import read_video
from impasto.media.write import Audio
from impasto.models.sampling.arguments import Draft
from impasto.models.sampling.chaining import as_wav
from impasto.models.sampling.clips import Clips
from impasto.models.sampling.conditions import align_lists, build_condition, condition_class, values_for
from impasto.models.sampling.media_arguments import MediaArgument, media_arguments, media_fields
from impasto.request import LIST_FIELDS, MEDIA_FIELDS, TENSOR_SUFFIXES
from impasto.utils.files import read_bytes
from impasto.utils.schema import listed

_FILES = (str, bytes, os.PathLike)
_Array = np.ndarray | torch.Tensor
_CONTROLS = ("control_image", "conditioning_frames", "image")  # the first that a pipeline has goes to its ControlNets


def read_media(draft: Draft) -> None:
    """Fill `draft.media`. The length and the rate of an input video or sound become the request's, where they apply."""
    signature, values = draft.signature, draft.values
    arguments = media_arguments(signature)
    zipped = {name: other for name, argument in arguments.items() if (other := argument.form.zipped_with)}
    if len(values.get("image_path", ())) > 1 and signature.parameter("strength") and not zipped:
        raise RequestError(f"{signature.name} starts from one image; give one", "image_path")
    reader = _Reader(draft, arguments.get(signature.parameter("video_path") or ""))
    fields = sorted((field for field in MEDIA_FIELDS if field in values), key=lambda field: field != "video_path")
    for field in fields:
        if name := signature.parameter(field):
            reader.add_field(field, name, arguments.get(name) or MediaArgument(MEDIA_FIELDS[field]))
    for name, argument in arguments.items():
        if draft.extras.get(name) is not None:
            reader.add(name, argument, draft.extras[name], name)
    for name, other in zipped.items():
        align_lists(draft, name, other)


class _Reader:
    """Decodes values of any depth. `field` is always the name by which the user gave a value."""

    def __init__(self, draft: Draft, main_video: MediaArgument | None) -> None:
        self._draft = draft
        self._clips = Clips(draft, main_video)
        self._name = ""  # the argument that is being read

    def add_field(self, field: str, name: str, argument: MediaArgument) -> None:
        value = self._draft.values[field]
        if (
            field in LIST_FIELDS - self._draft.moved_lists
            and len(value) == 1
            and not isinstance(value[0], list | tuple)
        ):
            value = value[0]  # the field cannot tell it from a bare value, and `add` restores a list that is needed
        if field not in self._draft.moved and argument.kind not in ("audio", "tensor"):
            value = _bytes_as_images(value)
        if field not in self._draft.moved and argument.kind == "audio" and isinstance(value, np.ndarray):
            self._name = name
            value = self._audio(argument, value, field)
        self.add(name, argument, value, field)

    def add(self, name: str, argument: MediaArgument, value: object, field: str) -> None:
        self._name, media = name, self._draft.media
        value = self._value(argument, value, field)
        is_video = argument.kind.endswith("video") and isinstance(value, list)
        is_single = not isinstance(value, list | tuple) or (is_video and _are_images(value))
        needs_list = argument.form.is_list or name == self._several_controls()
        if needs_list and is_single and not (isinstance(value, _Array) and field == name):
            value = [value]
        if name in media and argument.kind != "condition":
            raise RequestError(f"is given twice, as another field also sets {name}; drop one", field)
        media[name] = [*listed(media[name]), *listed(value)] if name in media else value

    def _several_controls(self) -> str | None:
        """Return the argument that takes one input for each ControlNet or adapter, if the model has a list of them."""
        classes = self._draft.checkpoint.component_classes.values()
        if not any(re.search("Multi(ControlNet|Adapter)", name) for name in classes):
            return None
        return next((name for name in _CONTROLS if name in self._draft.signature.defaults), None)

    def _value(self, argument: MediaArgument, value: object, field: str) -> object:
        if value is None or isinstance(value, _Array):
            return value
        if isinstance(value, list | tuple):
            if argument.kind.endswith("video") and (frames := self._frames(argument, value, field)):
                return frames
            items = [self._value(argument, item, field) for item in value]
            return items if isinstance(value, list) else tuple(items)
        if argument.kind == "condition":
            return self._condition(argument, value, field)
        if isinstance(value, Mapping) and (dict in argument.types or not argument.types) and field not in MEDIA_FIELDS:
            return {key: self._value(argument, item, f"{field}.{key}") for key, item in value.items()}
        if isinstance(value, _FILES):
            return self._file(argument, value, field)
        if isinstance(value, Image.Image) and argument.kind in ("image", "mask", "video", "mask video"):
            return self._image(argument, value, field)
        if field in MEDIA_FIELDS or isinstance(value, Mapping | Image.Image):
            forms = "a tensor" if argument.kind in ("audio", "tensor") else "a PIL image or a tensor"
            raise RequestError(f"should be a path, bytes, {forms}, not {type(value).__name__}", field)
        return value

    def _file(self, argument: MediaArgument, source: Any, field: str) -> object:
        is_tensor = kind_of(source) == "tensor" if isinstance(source, bytes) else _names_tensor(source)
        if argument.kind == "tensor" and not is_tensor:
            raise RequestError("should be a tensor, or a .safetensors or .npy file", field)
        if is_tensor:
            tensor = read_tensor(source, field)
            if argument.kind == "tensor" and self._name == field:
                self._draft.read_tensors.add(field)
            return tensor.numpy() if np.ndarray in argument.types and torch.Tensor not in argument.types else tensor
        if argument.kind == "audio":
            return self._audio(argument, source, field)
        if argument.kind.endswith("video"):
            return self._clips.read(source, field, argument.kind == "mask video")
        return self._image(argument, source, field)

    def _image(self, argument: MediaArgument, source: object, field: str) -> object:
        """Decode an image. A PIL image among the extras stays as it is, as when the pipeline is called directly."""
        if isinstance(source, Image.Image) and field not in MEDIA_FIELDS:
            image = source
        else:
            image = (read_mask if argument.kind.startswith("mask") else read_image)(source, field)
        if argument.kind == "mask video":
            return self._clips.fit([image], field, is_mask=True)
        if field == "image_path":
            self._draft.input_size = self._draft.input_size or image.size
        return image

    def _frames(self, argument: MediaArgument, items: Any, field: str) -> list[Image.Image] | None:
        """Return a list as one video, or None if its items are not all still images."""
        is_mask = argument.kind == "mask video"
        if not items and field in MEDIA_FIELDS:
            raise RequestError("is an empty list; give at least one frame", field)
        if not items or not all(isinstance(item, (Image.Image, *_FILES)) for item in items):
            return None
        if isinstance(first := items[0], _FILES) and (_names_tensor(first) or _kind(first, field) != "image"):
            return None
        read = read_mask if is_mask else read_image
        frames = [item if isinstance(item, Image.Image) else read(item, field) for item in items]
        return self._clips.fit(frames, field, is_mask)

    def _audio(self, argument: MediaArgument, source: object, field: str) -> torch.Tensor:
        """Decode sound at the model's rate and channels, and tell the pipeline the rate if it asks for it."""
        draft, form, name = self._draft, argument.form, self._name
        vae = draft.checkpoint.config_of("audio_vae") or draft.checkpoint.config_of("vae")
        pattern = rf"{name.removesuffix('_waveforms')}_sampl(e|ing)_rates?"
        key = next((key for key in draft.signature.defaults if re.fullmatch(pattern, key)), "")
        if not isinstance(stated := draft.extras.get(key, draft.media.get(key)), int | None):
            raise RequestError(f"should be one whole number, or left out, as {field} is a file", key)
        rate = stated or form.sample_rate or vae.get("sampling_rate") or vae.get("sample_rate")
        if isinstance(source, np.ndarray):
            if not rate or source.dtype.kind != "f" or source.ndim not in (1, 2) or len(np.atleast_2d(source)) > 8:
                wanted = "floats of channels x samples" if rate else f"given with its rate, as {key or 'a file'}"
                raise RequestError(f"is an array, which must be {wanted}; or give the whole result", field)
            source = as_wav(Audio(source, rate))
        audio = read_audio_input(source, field, rate, 1 if form.layout == "S" else vae.get("audio_channels"))
        if key:
            draft.media[key] = audio.rate
        if form.on_vae:
            draft.read_tensors.add(name)
        if (name == "audio" or form.sets_length) and draft.signature.parameter("audio_length"):
            seconds = audio.samples.shape[-1] / audio.rate
            if "audio_length" not in draft.asked:
                draft.values["audio_length"] = seconds
            elif (asked := draft.values["audio_length"]) < seconds - 0.01 and not form.sets_length:
                draft.warnings.append(f"{field}: the output has only {asked:g} of its {seconds:g} seconds")
        return _waveform(audio, form.layout)

    def _condition(self, argument: MediaArgument, value: object, field: str) -> object:
        """Make a condition object from a map of its fields, or from one image, video or sound."""
        if isinstance(value, (Image.Image, *_FILES)):
            kind = MEDIA_FIELDS.get(field) or ("image" if isinstance(value, Image.Image) else _kind(value, field))
            condition, given = values_for(argument.conditions, kind, value, field)
        elif isinstance(value, Mapping):
            condition, given = condition_class(argument.conditions, value, field), dict(value)
        elif dataclasses.is_dataclass(value):
            return value
        else:
            raise RequestError(f"should be a file or an object of fields, not {type(value).__name__}", field)
        names, values = {each.name for each in dataclasses.fields(condition)}, dict(given)
        for name, inner in media_fields(condition).items():
            if (source := given.get(name)) is None:
                continue
            place = field if field in MEDIA_FIELDS else f"{field}.{name}"
            is_file = isinstance(source, _FILES) and not _names_tensor(source)
            if is_file and inner.kind == "audio" and "sample_rate" in names:
                values |= _sound(name, source, place, given.get("sample_rate"))
            elif is_file and inner.kind == "video" and "fps" in names:  # it carries its own rate, and may carry sound
                video = read_video(source, place, fps=given.get("fps"))
                self._draft.warnings += video.warnings
                values |= {name: video.frames} | ({"fps": video.fps} if video.fps else {})
                if {"audio", "sample_rate"} <= names and "audio" not in given and has_audio(source, place):
                    values |= _sound("audio", source, place, given.get("sample_rate"))
            else:
                values[name] = decoded = self._value(inner, source, place)
                if is_file and Image.Image in inner.types and isinstance(decoded, list) and len(decoded) == 1:
                    values[name] = decoded[0]
        return build_condition(condition, values, field)


def _bytes_as_images(value: object) -> object:
    """Turn 8-bit arrays, as in a result's frames, into images. Pipelines would take them to run from 0 to 1."""
    if isinstance(value, np.ndarray) and value.dtype == np.uint8:
        if value.ndim == 2 or (value.ndim == 3 and value.shape[-1] in (3, 4)):
            return Image.fromarray(value)
        return [_bytes_as_images(item) for item in value] if value.ndim > 2 else value
    return [_bytes_as_images(item) for item in value] if isinstance(value, list) else value


def _sound(name: str, source: object, field: str, rate: int | None) -> dict[str, object]:
    """Return a condition's fields for a sound in mono or stereo, which carries its own rate."""
    audio = read_audio_input(source, field, rate)
    if len(audio.samples) > 2:
        audio = read_audio_input(source, field, rate, 2)
    return {name: _waveform(audio, "CS"), "sample_rate": audio.rate}


def _waveform(audio: Audio, layout: str | None) -> torch.Tensor:
    samples = torch.tensor(audio.samples)
    return samples[0] if layout == "S" else samples if layout == "CS" else samples[None]


def _kind(source: Any, field: str) -> str | None:
    if not isinstance(source, bytes) and os.path.isdir(os.path.expanduser(source)):
        return "video"
    return kind_of(source if isinstance(source, bytes) else read_bytes(source, field, MAX_IMAGE_BYTES))


def _names_tensor(source: Any) -> bool:
    return not isinstance(source, bytes) and os.fspath(source).lower().endswith(TENSOR_SUFFIXES)


def _are_images(items: Any) -> bool:
    return all(isinstance(item, Image.Image) for item in items)

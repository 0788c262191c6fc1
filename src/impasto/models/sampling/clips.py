"""Reads a request's videos at one frame rate, and fits the main one and the output's length to each other."""

from collections.abc import Mapping
from typing import Any

from PIL import Image

from impasto.errors import RequestError
from impasto.media.video import read_video
from impasto.models.sampling.arguments import Draft
from impasto.models.sampling.media_arguments import MediaArgument
from impasto.request import MAX_FPS, MIN_FPS

Frames = list[Image.Image]


class Clips:
    """The videos of one request. The main video is the first in `video_path`, and is read before any other."""

    def __init__(self, draft: Draft, main: MediaArgument | None) -> None:
        self._draft, self._main = draft, main
        self._fps: float | None = draft.value_or_default("fps")
        self._sets_length = main is not None and _sets_length(draft, main)
        # An upsampler's num_frames describes its input, and a default of None means the input's length.
        has_count = draft.signature.defaults.get(draft.signature.parameter("num_frames") or "") is not None
        self._has_count = has_count and "prompt" in draft.signature.defaults
        self._wanted = draft.value_or_default("num_frames") if self._has_count else draft.values.get("num_frames")
        self._length: int | None = None  # of the main video, once it is read and cut
        self._was_cut = False

    def read(self, source: object, field: str, is_mask: bool) -> Frames:
        """Decode as much of a file as the request uses."""
        is_main, draft = self._is_main(field), self._draft
        limit = (self._wanted if self._sets_length else None) if is_main else self._limit(is_mask)
        if self._fps and "fps" not in draft.asked and not is_mask:
            own = read_video(source, field, num_frames=1)
            if own.fps and own.has_more and abs(own.fps - self._fps) > 0.01:
                change = f"its {own.fps:g} frames a second were resampled to the output's {self._fps:g}"
                draft.warnings.append(f"{field}: {change}; give fps to change that")
        size = draft.output_size()
        video = read_video(source, field, fps=self._fps, num_frames=limit, min_size=size, mask=is_mask)
        if is_main and video.fps and not self._fps and draft.takes("fps"):
            if not MIN_FPS <= video.fps <= MAX_FPS:
                raise RequestError(f"has {video.fps:g} frames a second, outside the limits; give fps", field)
            self._fps = draft.values["fps"] = float(video.fps)
        if is_main:
            draft.input_size = video.size
        draft.warnings += video.warnings
        return self.fit(video.frames, field, is_mask, video.has_more)

    def fit(self, frames: Frames, field: str, is_mask: bool, has_more: bool = False) -> Frames:
        """Cut frames to the length that the request uses. A mask of one frame is repeated for all."""
        if self._is_main(field):
            self._draft.input_size = self._draft.input_size or frames[0].size
            self._length = self._fit_main(len(frames), field, has_more) if self._sets_length else len(frames)
            if not self._sets_length:
                self._check_condition(len(frames), field)
            return frames[: self._length]
        if is_mask and len(frames) == 1 and not has_more:
            return frames * (self._length or self._wanted or 1)
        if is_mask and self._length and len(frames) < self._length:
            cause = f"has {len(frames)} frames, and the video has {self._length}"
            raise RequestError(f"{cause}; give a mask as long, or a single image", field)
        if (limit := self._limit(is_mask)) and (has_more or len(frames) > limit):
            self._draft.warnings.append(f"{field}: only its first {limit} frames are used, as the video has no more")
        elif not is_mask and not limit:
            self._check_condition(len(frames), field)
        return frames[:limit]

    def _is_main(self, field: str) -> bool:
        return field == "video_path" and self._length is None

    def _limit(self, is_mask: bool) -> int | None:
        return self._length if is_mask or self._was_cut else None

    def _fit_main(self, found: int, field: str, has_more: bool) -> int:
        """Return how many frames of the main video are used, and make the output as long."""
        draft, wanted = self._draft, self._wanted
        is_open = draft.signature.parameter("num_frames") and not self._has_count  # the pipeline fits the two itself
        if "num_frames" in draft.asked and wanted and found < wanted and not is_open:
            rate = f" at {self._fps:g} a second" if self._fps else ""
            raise RequestError(f"is {wanted}, but {field} has only {found} frames{rate}; lower it", "num_frames")
        length = min(found, wanted or found)
        assert self._main is not None
        step = self._main.form.frame_step or (_frame_step(draft) if self._has_count else 1)
        fitted = length - (length - 1) % step
        reasons = [f"the model takes a multiple of {step}, plus 1"] if fitted < length else []
        if has_more or found > length:
            origin = "" if "num_frames" in draft.asked else " by default"
            reasons.insert(0, f"num_frames is {wanted}{origin}")
        if reasons:
            draft.warnings.append(f"{field}: only its first {fitted} frames are used, as {' and '.join(reasons)}")
        is_valid = (fitted - 1) % draft.checkpoint.family.frame_step == 0  # or its record could not be run again
        if self._has_count or (is_valid and not draft.signature.parameter("num_frames")):
            draft.values["num_frames"] = fitted
        self._was_cut, draft.input_frames = bool(reasons), fitted
        return fitted

    def _check_condition(self, length: int, field: str) -> None:
        """Warn of what the pipeline will cut from a video that it continues, or takes as a condition."""
        if self._sets_length or not self._has_count:
            return
        step = _frame_step(self._draft) if self._draft.checkpoint.family.frame_step > 1 else 1
        if self._wanted and length > self._wanted:
            cause = f"its {length} frames are more than num_frames, {self._wanted}"
            self._draft.warnings.append(f"{field}: {cause}, so the model uses only a part of them")
        elif extra := (length - 1) % step:
            cause = f"the model takes a multiple of {step}, plus 1"
            self._draft.warnings.append(f"{field}: only its first {length - extra} frames are used, as {cause}")


def _sets_length(draft: Draft, video: MediaArgument) -> bool:
    """Return whether the output has a frame for each of the main video's, as opposed to continuing from them."""
    signature = draft.signature
    if video.kind == "condition" or any(name.endswith("frame_indices") for name in signature.defaults):
        return False
    is_edit = signature.parameter("mask_path") or "prompt" not in signature.defaults
    is_control = signature.parameter("video_path") != "video"
    return bool(video.form.sets_length or is_edit or is_control or not signature.parameter("num_frames"))


def _frame_step(draft: Draft) -> int:
    """Return how many frames make one latent frame."""
    vae: Mapping[str, Any] = draft.checkpoint.config_of("vae")
    halvings = vae.get("temperal_downsample") or vae.get("spatio_temporal_scaling")  # the first is diffusers' spelling
    stated = vae.get("temporal_compression_ratio") or vae.get("scale_factor_temporal")
    return int(stated or (2 ** sum(halvings) if halvings else draft.checkpoint.family.frame_step))

"""Limits on what an HTTP client may ask of a pipeline: sizes, step counts, and which arguments it may set."""

import re

from impasto.errors import RequestError
from impasto.models.sampling.signature import Signature
from impasto.request import MAX_PROMPT_CHARS, Request, argument_media
from impasto.server.options import Limits
from impasto.server.protocol import Data

_FORBIDDEN = {
    r"(^|_)(paths?|files?|dir|folder|urls?)$": "names a place on the server",
    r"^callback|^generator$|^output_type$|^return_dict$": "is set by the server",
    r"(latents|embeds)$": "is a tensor, which a request cannot carry",
    r"_per_prompt$|^batch_size$": "counts outputs, which n does",
}
_REQUIRED_TYPES: dict[str, tuple[type, str]] = {
    r"^(negative_)?prompt(_\d)?$": (str, "one text"),  # a list would make a batch, past the limit on outputs
    r"^(sigmas|timesteps)$": (list, "a list of numbers"),
    r"_kwargs$": (dict, "an object"),
}
_MAX_TOKENS = 2048  # a prompt is padded to its length, and the encoder's memory grows with the square of that
_TEXT_ARGUMENT = re.compile(r"prompt|text|lyrics|caption|instruction|language|transcription|(mode|type|method)$")


def check_client_extras(extras: Data, signature: Signature) -> None:
    """Refuse diffusers_kwargs that could reach the server's files, or bypass its limits."""
    for key, value in extras.items():
        for pattern, reason in _FORBIDDEN.items():
            if re.search(pattern, key):
                raise RequestError(f"{key[:100]} {reason}; drop it", "diffusers_kwargs")
        for pattern, (kind, words) in _REQUIRED_TYPES.items():
            if re.search(pattern, key) and not isinstance(value, kind | None):
                raise RequestError(f"{key[:100]} should be {words}", "diffusers_kwargs")
        if isinstance(value, str) and len(value) > MAX_PROMPT_CHARS:
            message = f"{key[:100]} is over the limit of {MAX_PROMPT_CHARS} characters; shorten it"
            raise RequestError(message, "diffusers_kwargs")
        # Some pipelines open any text that is given for a video or audio, as a path or a URL.
        is_text = _TEXT_ARGUMENT.search(key) or isinstance(signature.defaults.get(key), str)
        is_media = argument_media(key)  # the HTTP process has replaced its uploads by checked bytes
        if (not is_text and _contains(value, str)) or (not is_media and _contains(value, bytes)):
            message = f"{key[:100]} might be read as a path, so it takes no text or file; drop it"
            raise RequestError(message, "diffusers_kwargs")


def check_limits(request: Request, limits: Limits, signature: Signature) -> None:
    """Refuse a request over the operator's limits. It is resolved, so its fields include those given as extras."""
    width, height = request.width or request.height or 0, request.height or request.width or 0
    _check_limit("width" if width >= height else "height", width * height, limits.max_pixels, "pixels")
    _check_limit("num_frames", request.num_frames, limits.max_frames, "frames")
    _check_limit("num_inference_steps", request.num_inference_steps, limits.max_steps, "steps")
    _check_limit("num_outputs_per_prompt", request.num_outputs_per_prompt, limits.max_outputs, "outputs")
    _check_limit("audio_length", request.audio_length, limits.max_audio_length, "seconds")
    usual = signature.defaults.get(signature.parameter("max_sequence_length") or "")
    max_tokens = max(_MAX_TOKENS, usual if isinstance(usual, int) else 0)
    _check_limit("max_sequence_length", request.max_sequence_length, max_tokens, "tokens")
    by_name = {
        r"(^|_)steps$": (limits.max_steps, "steps"),
        r"frames$|video_length$": (limits.max_frames, "frames"),
        r"(height|width|resolution)$": (int(limits.max_pixels**0.5), "pixels a side"),
        r"sequence_length": (max_tokens, "tokens"),
        r"area$|pixels$": (limits.max_pixels, "pixels"),
        r"_in_s$|duration|seconds": (limits.max_audio_length, "seconds"),
    }
    for key, value in (request.diffusers_kwargs or {}).items():
        items = value if isinstance(value, list) else [value]
        numbers = [abs(item) for item in items if isinstance(item, int | float)]
        for pattern, (limit, unit) in by_name.items():
            if re.search(pattern, key) and max(numbers, default=0) > limit:
                raise RequestError(f"{key} is over the limit of {limit:,} {unit}; lower it", "diffusers_kwargs")
        if key.endswith(("sigmas", "timesteps")) and len(numbers) > limits.max_steps:
            raise RequestError(f"{key} is over the limit of {limits.max_steps} steps; shorten it", "diffusers_kwargs")


def _check_limit(field: str, amount: float | None, limit: float, unit: str) -> None:
    if amount is not None and amount > limit:
        raise RequestError(f"{amount:,.10g} {unit} is over the limit of {limit:,.10g}; lower it", field)


def _contains(value: object, kind: type) -> bool:
    if isinstance(value, dict | list):
        return any(_contains(item, kind) for item in (value.values() if isinstance(value, dict) else value))
    return isinstance(value, kind)

"""The checks on a client's diffusers_kwargs, which must neither name a file on the server nor bypass its limits."""

import dataclasses
import re
from collections.abc import Iterator, Mapping

from impasto.errors import RequestError, suggestion
from impasto.media.sniff import is_tensor
from impasto.models.sampling.media_arguments import (
    MediaArgument,
    field_types,
    media_arguments,
    media_fields,
    takes_only_scalars,
)
from impasto.models.sampling.signature import Signature
from impasto.request import MAX_PROMPT_CHARS, TENSOR_NAMES, argument_media
from impasto.server.protocol import Data
from impasto.server.worker.diffusion.text_arguments import is_text_argument
from impasto.utils.schema import allowed_types, listed

_FORBIDDEN_AT_ANY_DEPTH = {
    r"(^|_)(paths?|files?|dir|folder|urls?)$": "names a place on the server",
    r"remote_code": "would let code be loaded",
    r"\W": "is not a name, and might be read as a path",
}
_FORBIDDEN = _FORBIDDEN_AT_ANY_DEPTH | {
    r"^callback|^generator$|^output_type$|^return_dict$": "is set by the server",
    r"_per_prompt$|^batch_size$": "counts outputs, which n does",
}
_REQUIRED_TYPES: dict[str, tuple[type, str]] = {
    r"^(negative_|task_)?prompt(_\d)?$": (str, "one text"),  # a list would make a batch, past the limit on outputs
    r"^(sigmas|timesteps)$": (list, "a list of numbers"),
    r"_kwargs$": (dict, "an object"),
}


def check_client_extras(extras: Data, signature: Signature) -> None:
    """Refuse text where it is not known to be text, and files where they will not be decoded.

    Some pipelines open any text or bytes that they are given, as a path or a URL.
    """
    media = media_arguments(signature)
    for key, value in extras.items():
        _check_name(key, key, _FORBIDDEN)
        for pattern, (kind, words) in _REQUIRED_TYPES.items():
            if re.search(pattern, key) and not isinstance(value, kind | None):
                raise _refusal(key, f"should be {words}")
        if TENSOR_NAMES.search(key) and not all(isinstance(leaf, bytes | None) for leaf in leaves(value)):
            raise _refusal(key, "is a tensor; send it as a .safetensors or .npy file")
        is_text = is_text_argument(key) or isinstance(signature.defaults.get(key), str)
        has_object = any(isinstance(item, dict) for item in listed(value) or ())
        if has_object and not is_text and takes_only_scalars(signature, key):  # a loop over it would get its keys
            raise _refusal(key, "takes no object; drop it")
        _check(key, value, media.get(key), is_text)


def check_decoded(arguments: Mapping[str, object]) -> None:
    """Refuse a call in which a file is left as bytes, whatever the reason."""
    for key, value in arguments.items():
        if any(isinstance(leaf, bytes) for leaf in leaves(value)):
            raise _refusal(key, "takes no file in that place; drop it")


def is_tensor_file(value: object) -> bool:
    return isinstance(value, bytes) and is_tensor(value)


def leaves(value: object) -> Iterator[object]:
    """Yield all that is inside nested lists, maps and condition objects."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    if isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from leaves(item)
    else:
        yield value


def _check(place: str, value: object, media: MediaArgument | None, is_text: bool) -> None:
    if isinstance(value, list):
        for item in value:
            _check(place, item, media, is_text)
    elif isinstance(value, dict) and media and media.conditions:
        inner = {name: field for each in media.conditions for name, field in media_fields(each).items()}
        types = {name: hint for each in media.conditions for name, hint in field_types(each).items()}
        for key, item in value.items():
            if key not in types:
                hint = suggestion(key, types, f"the fields are {', '.join(types)}")
                raise _refusal(place, f"has no field {key[:100]}; {hint}")
            is_choice = item in allowed_types(types[key])  # one of a Literal's words
            _check(f"{place}.{key}", item, inner.get(key), is_choice or is_text_argument(key))
    elif isinstance(value, dict):
        for key, item in value.items():
            _check_name(f"{place}.{key}", key, _FORBIDDEN_AT_ANY_DEPTH)
            _check(place, item, media, is_text and not argument_media(key))
    elif isinstance(value, str) and media:
        raise _refusal(place, "should be an uploaded file, a data: URL or an http(s) URL")
    elif (isinstance(value, str) and not is_text) or (isinstance(value, bytes) and not media):
        raise _refusal(place, "might be read as a path, so it takes no text or file; drop it")
    elif isinstance(value, str) and len(value) > MAX_PROMPT_CHARS:
        raise _refusal(place, f"is over the limit of {MAX_PROMPT_CHARS} characters; shorten it")
    elif isinstance(value, str) and "template" in place and re.search(r"\{\d*[.\[:!]", value.replace("{{", "")):
        raise _refusal(place, "is filled in by str.format, so it may hold only a plain {}; drop the rest")
    elif media and is_tensor_file(value) and place != "image" and (media.kind != "tensor" or "." in place):
        raise _refusal(place, "takes no tensor over HTTP, where its size could not be checked; send it as media")


def _check_name(place: str, name: str, forbidden: Mapping[str, str]) -> None:
    for pattern, reason in forbidden.items():
        if re.search(pattern, name):
            raise _refusal(place, f"{reason}; drop it")


def _refusal(place: str, reason: str) -> RequestError:
    return RequestError(f"{place[:100]} {reason}", "diffusers_kwargs")

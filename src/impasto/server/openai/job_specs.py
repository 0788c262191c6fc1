"""Reads an HTTP body and turns it into a `JobSpec` for the worker, for a diffusion model or for a graph."""

import asyncio
import hashlib
from typing import Any

import msgspec
from starlette.requests import Request
from starlette.requests import Request as HttpRequest

from impasto.errors import RequestError, suggestion
from impasto.media.sniff import FileKind
from impasto.request import FIELDS, MEDIA_FIELDS
from impasto.server.http.context import choose_model, context, model_in_url
from impasto.server.http.forms import read_values
from impasto.server.http.uploads import ANY_KIND, Loader, is_file, is_image
from impasto.server.jobs.manager import KEY_HEADER, Key, MakeSpec
from impasto.server.openai.bodies import STRUCTURED, B, Sampling
from impasto.server.protocol import Data, Emit, GraphResult, JobSpec
from impasto.server.served_model import ServedModel
from impasto.server.upload_budget import count_upload
from impasto.server.voices import VoiceStore
from impasto.server.worker.diffusion.text_arguments import is_text_argument

_FOR_THE_WORKER = ("quality", "seconds")  # the worker turns these into request fields
_MAX_KEY_LENGTH = 255
_REFERENCE = "input_reference"  # the field of /v1/videos that takes an image or a video
_VISUAL: tuple[FileKind, ...] = ("image", "video")
_FILE_KINDS: dict[str, tuple[FileKind, ...]] = {
    "image": ("image",),
    "mask": _VISUAL,
    "video": _VISUAL,
    "audio": ("audio",),
}
DEFAULT_VOICE = "default"
# Each stands for the default voice, unless a voice of that name exists.
_OPENAI_VOICES = (
    *("alloy", "ash", "ballad", "cedar", "coral", "echo", "fable"),
    *("marin", "nova", "onyx", "sage", "shimmer", "verse"),
)


async def read_body(request: HttpRequest, schema: type[B], task: str | None) -> tuple[ServedModel, B, Key | None]:
    """Return the model that is to serve `task`, the request's validated body, and its idempotency key if it has one."""
    values = _merge_extra_body(await read_values(request, STRUCTURED))
    body = schema.parse(with_model(values, await model_in_url(request, request.query_params.get("model"))))
    model = choose_model(request, body.model, task)
    if user := body.user or body.safety_identifier:
        request.scope["impasto.user"] = user
    if (text := request.headers.get(KEY_HEADER)) is None:
        return model, body, None
    if not 0 < len(text) <= _MAX_KEY_LENGTH:
        raise RequestError(f"should be 1 to {_MAX_KEY_LENGTH} characters long", KEY_HEADER)
    content = [request.scope["path"], body.model_dump(exclude_defaults=True)]
    return model, body, Key(text, hashlib.sha256(msgspec.msgpack.encode(content, order="sorted")).hexdigest())


def with_model(values: Data, name: str | None) -> Data:
    """Add the URL's ?model= to a body's values."""
    if not name:
        return values
    if values.get("model") not in (None, "", name):
        raise RequestError("is given twice, also in the URL; drop one", "model")
    return values | {"model": name}


def _merge_extra_body(values: Data) -> Data:
    """Merge extra_body into the body. OpenAI's SDK does that itself, but other clients send it as a field."""
    extra = values.pop("extra_body", None) or {}
    if not isinstance(extra, dict):
        raise RequestError("should be an object of more fields", "extra_body")
    for field, value in extra.items():
        if values.setdefault(field, value) is not value and str(values[field]) != str(value):
            raise RequestError("is given twice, also in extra_body; drop one", field[:100])
    return values


async def job_spec_for(model: ServedModel, body: Sampling, task: str, **delivery: Any) -> JobSpec:
    """Build the job spec for a body, with its media fetched. `delivery` holds the spec's format and event options."""
    given = body.given()
    values = {name: given[name] for name in _FOR_THE_WORKER if name in given}
    names: dict[str, str] = {}  # the client's name for a field, for error messages
    for field, spec in FIELDS.items():
        if not spec.routes:
            continue
        # Prefer the name that the client gave, then one that this route takes.
        name = min(spec.http_names, key=lambda name: (name not in given, name not in type(body).model_fields))
        if others := [other for other in spec.http_names if other in given and other != name]:
            raise RequestError(f"cannot be given with {name}; drop one", others[0])
        if name in given:
            values[field] = given[name]
        if spec.http_names != (field,):
            names[field] = name
    if "size" in given:
        values["width"], values["height"] = map(int, given["size"].split("x"))
        names |= {"width": "size", "height": "size"}
    if "seconds" in given and "num_frames" not in given:
        names["num_frames"] = "seconds"
    values["lora"] = model.default_loras if body.lora is None else [choice.given() for choice in body.lora]
    added, request_task = model.additions.ids_for(values), asyncio.current_task()
    assert request_task
    model.additions.hold_until(request_task, added)
    await _load_media(values, names, task, loader := Loader(model.options))
    return JobSpec(task, values, names, priority=body.priority, has_clips=loader.has_clips, additions=added, **delivery)


async def _load_media(values: Data, names: dict[str, str], task: str, loader: Loader) -> None:
    """Replace each upload or URL by its bytes. The engine would read text in a media field as a path on the server."""
    for field, media in MEDIA_FIELDS.items():
        if field in values:
            name = names.get(field, field)
            kinds = _FILE_KINDS["image" if media == "mask" and task != "video" else media]
            values[field] = await loader.files(values[field], name, _VISUAL if name == _REFERENCE else kinds)
    if names.get("image_path") == _REFERENCE and loader.has_clips:
        await _move_video_reference(values, names)
    if extras := values.get("diffusers_kwargs"):
        try:
            values["diffusers_kwargs"] = {key: await _with_files(v, key, key, loader) for key, v in extras.items()}
        except RequestError as error:
            raise RequestError(str(error), "diffusers_kwargs") from error


async def _move_video_reference(values: Data, names: dict[str, str]) -> None:
    """Make a video in input_reference the request's video. An animated GIF stays an image."""
    reference = values.get("image_path")
    if isinstance(reference, bytes) and not await asyncio.to_thread(is_image, reference):
        if "video_path" in values:
            raise RequestError(f"is a video, and so is {names['video_path']}; drop one", _REFERENCE)
        values["video_path"], names["video_path"] = values.pop("image_path"), _REFERENCE


async def _with_files(value: object, key: str, place: str, loader: Loader) -> object:
    """Load the files in a pipeline's argument, at any depth. The worker decides whether it takes them."""
    if isinstance(value, str) and is_text_argument(key):
        return value  # a prompt may start with a URL
    if is_file(value):
        return await loader.files(value, place, ANY_KIND)
    if isinstance(value, list):
        return [await _with_files(item, key, f"{place}[{n}]", loader) for n, item in enumerate(value)]
    if isinstance(value, dict):
        return {name: await _with_files(item, name, f"{place}.{name}", loader) for name, item in value.items()}
    return value


async def run_graph_job(
    request: Request, model: ServedModel, make: MakeSpec, key: Key | None, listener: Emit | None = None
) -> GraphResult:
    if key and listener:
        raise RequestError("cannot repeat a stream; drop it, or do not stream", KEY_HEADER)
    record = await context(request).jobs.run(model, make, key, False, listener)
    assert record.outcome
    return msgspec.msgpack.decode(record.outcome.outputs[0].data, type=GraphResult)


def capabilities(model: ServedModel) -> Data:
    declared: Data = model.description["capabilities"]
    return declared


def own_voices(model: ServedModel) -> list[str]:
    """Return the names of the voices that are built into the model."""
    declared = capabilities(model)
    return list(dict.fromkeys([DEFAULT_VOICE, *([] if declared["requires_uploaded_voice"] else declared["voices"])]))


def require_uploads(model: ServedModel, field: str) -> None:
    if not capabilities(model)["takes_uploaded_voices"]:
        remedy = f"choose one of its own: {', '.join(own_voices(model))}"
        raise RequestError(f"this model cannot imitate a voice; {remedy}", field)


async def voice_values(
    model: ServedModel, voices: VoiceStore, given: Data, voice: str | None, field: str, loader: Loader
) -> Data:
    """Return the job's `voice`, or its `ref_audio` and `ref_text`. `field` is the client's name for `voice`."""
    values: Data = {key: given[key] for key in ("ref_audio", "ref_text") if key in given}
    for key in values:
        require_uploads(model, key)
    if voice in _OPENAI_VOICES and voice not in own_voices(model) and not await voices.find(voice):
        voice = DEFAULT_VOICE
    if voice is not None and voice != DEFAULT_VOICE:
        if "ref_audio" in values:
            raise RequestError(f"cannot be given with a named voice; drop it, or set {field} to default", "ref_audio")
        values = await _named_voice(model, voices, voice, field) | values
    elif "ref_audio" in values:
        values["ref_audio"] = await loader.load(values["ref_audio"], "ref_audio")
    if "ref_text" in values and "ref_audio" not in values:
        raise RequestError("is the words of ref_audio or of an uploaded voice; add one, or drop it", "ref_text")
    return values


async def _named_voice(model: ServedModel, voices: VoiceStore, name: str, field: str) -> Data:
    if name in (known := own_voices(model)):
        return {"voice": name}
    if found := await voices.find(name):
        require_uploads(model, field)
        voice, sample = found
        count_upload(len(sample))
        return {"ref_audio": sample} | ({} if voice.ref_text is None else {"ref_text": voice.ref_text})
    hint = suggestion(name, known, f"choose from {', '.join(known)}, or see /v1/audio/voices")
    raise RequestError(f"there is no voice {name!r}; {hint}", field)

"""What a graph's routes share: running a job, and resolving a voice."""

from collections.abc import Awaitable, Callable

import msgspec
from starlette.requests import Request

from impasto.errors import RequestError, suggestion
from impasto.server.http.context import Context, context
from impasto.server.http.uploads import Loader
from impasto.server.jobs.idempotency import HEADER, Key
from impasto.server.protocol import Data, Emit, GraphResult, JobSpec

DEFAULT_VOICE = "default"


async def run_graph_job(
    request: Request, make: Callable[[], Awaitable[JobSpec]], key: Key | None, listener: Emit | None = None
) -> GraphResult:
    if key and listener:
        raise RequestError("cannot repeat a stream; drop it, or do not stream", HEADER)
    record = await context(request).jobs.run(make, key, False, listener)
    assert record.outcome
    return msgspec.msgpack.decode(record.outcome.outputs[0].data, type=GraphResult)


def capabilities(server: Context) -> Data:
    declared: Data = server.description["capabilities"]
    return declared


def own_voices(server: Context) -> list[str]:
    """Return the names of the voices that are built into the model."""
    declared = capabilities(server)
    return list(dict.fromkeys([DEFAULT_VOICE, *([] if declared["requires_uploaded_voice"] else declared["voices"])]))


def require_uploads(server: Context, field: str) -> None:
    if not capabilities(server)["takes_uploaded_voices"]:
        remedy = f"choose one of its own: {', '.join(own_voices(server))}"
        raise RequestError(f"this model cannot imitate a voice; {remedy}", field)


async def voice_values(server: Context, given: Data, voice: str | None, field: str, loader: Loader) -> Data:
    """Return the job's `voice`, or its `ref_audio` and `ref_text`. `field` is the client's name for `voice`."""
    values: Data = {key: given[key] for key in ("ref_audio", "ref_text") if key in given}
    for key in values:
        require_uploads(server, key)
    if voice is not None and voice != DEFAULT_VOICE:
        if "ref_audio" in values:
            raise RequestError(f"cannot be given with a named voice; drop it, or set {field} to default", "ref_audio")
        values = await _named_voice(server, voice, field) | values
    elif "ref_audio" in values:
        values["ref_audio"] = await loader.load(values["ref_audio"], "ref_audio")
    if "ref_text" in values and "ref_audio" not in values:
        raise RequestError("is the words of ref_audio or of an uploaded voice; add one, or drop it", "ref_text")
    return values


async def _named_voice(server: Context, name: str, field: str) -> Data:
    if name in (known := own_voices(server)):
        return {"voice": name}
    if found := await server.voices.find(name):
        require_uploads(server, field)
        voice, sample = found
        return {"ref_audio": sample} | ({} if voice.ref_text is None else {"ref_text": voice.ref_text})
    hint = suggestion(name, known, f"choose from {', '.join(known)}, or see /v1/audio/voices")
    raise RequestError(f"there is no voice {name!r}; {hint}", field)

"""The routes under /v1/audio. Each has a router of its own, as a server has only those that its models can serve."""

import functools
import html
import re
import time
import uuid
import zlib
from collections.abc import Iterator

import msgspec
from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse, PlainTextResponse

from impasto.errors import RequestError
from impasto.server.errors import not_found
from impasto.server.http.context import ModelInUrl, choose_model, context
from impasto.server.http.openapi import request_docs, response_docs
from impasto.server.http.streams import AudioStream, EventStream, unless_disconnected
from impasto.server.http.uploads import Loader
from impasto.server.jobs.store import Record
from impasto.server.keys import caller
from impasto.server.openai.bodies import AudioGeneration
from impasto.server.openai.graph_bodies import Speech, Transcription, VoiceUpload
from impasto.server.openai.job_specs import (
    capabilities,
    job_spec_for,
    own_voices,
    read_body,
    require_uploads,
    run_graph_job,
    voice_values,
)
from impasto.server.openai.replies import MEDIA_TYPES, Report, b64, media_reply, progress_event
from impasto.server.protocol import (
    AdmitMsg,
    AudioChunk,
    Data,
    GraphResult,
    JobEvent,
    JobSpec,
    ProgressEvent,
    Segment,
    TextChunk,
)
from impasto.server.served_model import ServedModel
from impasto.server.voices import Voice, VoiceStore, name_taken

generate_router = APIRouter(prefix="/v1/audio")
speech_router = APIRouter(prefix="/v1/audio")
transcriptions_router = APIRouter(prefix="/v1/audio")
voices_router = APIRouter(prefix="/v1/audio/voices")
_AUDIO = response_docs("audio/*", "text/event-stream")
_TRANSCRIPT = response_docs("text/plain", "text/vtt", "text/event-stream")
_JOINER = "\u2060"  # SubRip has no escapes, but this character is not drawn
_LONGEST_SAMPLE = 60  # seconds, of an uploaded voice


@generate_router.post(
    "/generate", response_class=Response, responses=_AUDIO, openapi_extra=request_docs(AudioGeneration)
)
async def generate_audio(request: Request) -> Response:
    """Make audio from a prompt."""
    server = context(request)
    model, body, key = await read_body(request, AudioGeneration, "audio")
    delivery = {"format": body.response_format, "stream": body.stream, "progress": body.progress}
    make = functools.partial(job_spec_for, model, body, "audio", **delivery)
    work = functools.partial(server.jobs.run, model, make, key, False)
    if body.stream:
        return await EventStream(work, _generation_progress, _generation_done).opened(request)
    record = await unless_disconnected(request, work())
    assert record.outcome
    return media_reply(record.outcome)


def _generation_progress(event: JobEvent) -> Data | None:
    return progress_event("audio_generation", event) if isinstance(event, ProgressEvent) else None


def _generation_done(record: Record) -> Iterator[Data]:
    assert record.outcome
    report = Report(**record.outcome.report).model_dump()
    for output in record.outcome.outputs:
        audio = {"response_format": output.format, "b64_json": b64(output.data)}
        yield {"type": "audio_generation.completed"} | output.facts | report | audio


@speech_router.post("/speech", response_class=Response, responses=_AUDIO, openapi_extra=request_docs(Speech))
async def speak(request: Request) -> Response:
    """Say a text aloud."""
    model, body, key = await read_body(request, Speech, "speech")
    make = functools.partial(_speech_spec, model, context(request).voices, body)
    work = functools.partial(run_graph_job, request, model, make, key)
    media_type = MEDIA_TYPES[body.response_format]
    if body.stream_format == "sse":
        return await EventStream(work, _speech_delta, _speech_done).opened(request)
    if body.stream_format == "audio":
        return await AudioStream(work, _bare_audio, lambda _: (), media_type).opened(request)
    return Response((await unless_disconnected(request, work())).audio, media_type=media_type)


async def _speech_spec(model: ServedModel, voices: VoiceStore, body: Speech) -> JobSpec:
    given = body.given()
    values = {"text": body.input} | {name: given[name] for name in ("speed", "language", "seed") if name in given}
    values |= await voice_values(model, voices, given, body.voice, "voice", Loader(model.options))
    return JobSpec("speech", values, {"text": "input"}, body.response_format, stream=bool(body.stream_format))


def _bare_audio(event: JobEvent) -> Data | None:
    return {"audio": event.audio} if isinstance(event, AudioChunk) else None


def _speech_delta(event: JobEvent) -> Data | None:
    return {"type": "speech.audio.delta", "audio": b64(event.audio)} if isinstance(event, AudioChunk) else None


def _speech_done(result: GraphResult) -> list[Data]:
    read, made = (result.usage.prompt_tokens, result.usage.completion_tokens) if result.usage else (0, 0)
    usage = {"input_tokens": read, "output_tokens": made, "total_tokens": read + made}
    return [{"type": "speech.audio.done", "usage": usage}]


@transcriptions_router.post("/transcriptions", responses=_TRANSCRIPT, openapi_extra=request_docs(Transcription))
async def transcribe(request: Request) -> Response:
    """Write down the words in a recording."""
    model, body, key = await read_body(request, Transcription, "transcribe")
    work = functools.partial(run_graph_job, request, model, functools.partial(_transcription_spec, body), key)
    if body.stream:
        return await EventStream(work, _transcript_delta, _transcript_done).opened(request)
    result = await unless_disconnected(request, work())
    match body.response_format:
        case "text":
            return PlainTextResponse(result.text + "\n")
        case "srt":
            return PlainTextResponse(_srt(result.segments))
        case "vtt":
            return Response(_vtt(result.segments), media_type="text/vtt")
    reply: Data = {"text": result.text}
    if result.duration is not None:
        reply["usage"] = {"type": "duration", "seconds": result.duration}
    if body.timed:
        reply |= _verbose(result, body.temperature or 0.0)
    return JSONResponse(reply)


def _verbose(result: GraphResult, temperature: float) -> Data:
    """Return what verbose_json adds. OpenAI's type requires every one of these fields."""
    segments = []
    for id, segment in enumerate(result.segments):
        text = segment.text.encode()
        derived = {"temperature": temperature, "compression_ratio": len(text) / len(zlib.compress(text))}
        segments.append({"id": id} | msgspec.structs.asdict(segment) | derived)
    duration = result.duration
    if duration is None:  # in a result that an earlier version stored
        duration = max((segment.end for segment in result.segments), default=0.0)
    return {"task": "transcribe", "language": result.language or "unknown", "duration": duration, "segments": segments}


async def _transcription_spec(body: Transcription) -> JobSpec:
    given = body.given()
    values = {"audio": body.file} | {key: given[key] for key in ("language", "prompt", "temperature") if key in given}
    names = {"audio": "file", "timestamps": "response_format"}
    return JobSpec("transcribe", values | ({"timestamps": True} if body.timed else {}), names, stream=body.stream)


def _transcript_delta(event: JobEvent) -> Data:
    assert isinstance(event, TextChunk)
    return {"type": "transcript.text.delta", "delta": event.text}


def _transcript_done(result: GraphResult) -> list[Data]:
    return [{"type": "transcript.text.done", "text": result.text}]


def _srt(segments: list[Segment]) -> str:
    """Write SubRip. As in `_vtt`, text is escaped so that it cannot end its cue, start another, or be markup."""

    def plain(text: str) -> str:
        return re.sub(r"[<{\\&]|--(?=>)", rf"\g<0>{_JOINER}", text)

    return "".join(f"{n}\n{times}\n{plain(text)}\n\n" for n, (times, text) in enumerate(_cues(segments, ","), 1))


def _vtt(segments: list[Segment]) -> str:
    cues = (f"{times}\n{html.escape(text, quote=False)}\n\n" for times, text in _cues(segments, "."))
    return "WEBVTT\n\n" + "".join(cues)


def _cues(segments: list[Segment], mark: str) -> list[tuple[str, str]]:
    lines = ((segment, " ".join(segment.text.split())) for segment in segments)
    return [(f"{_clock(part.start, mark)} --> {_clock(part.end, mark)}", text) for part, text in lines if text]


def _clock(seconds: float, mark: str) -> str:
    whole, milliseconds = divmod(round(seconds * 1000), 1000)
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{mark}{milliseconds:03}"


@voices_router.get("")
async def list_voices(request: Request, model: ModelInUrl) -> Data:
    """The names that a request can give as its voice, and the uploaded voices in full."""
    served = choose_model(request, model, "voice")
    uploaded = await context(request).voices.all()
    usable = [voice.name for voice in uploaded] if capabilities(served)["takes_uploaded_voices"] else []
    return {"voices": [*own_voices(served), *usable], "uploaded_voices": [_voice_entry(voice) for voice in uploaded]}


@voices_router.post("", openapi_extra=request_docs(VoiceUpload, keyed=False))
async def upload_voice(request: Request) -> Data:
    """Keep a recording as a voice, for a model that can imitate one."""
    server = context(request)
    model, body, _ = await read_body(request, VoiceUpload, "voice")
    require_uploads(model, "audio_sample")
    if body.name in own_voices(model):
        raise name_taken()
    model.pool.require("ok")
    values = {"audio_sample": body.audio_sample, "max_seconds": min(_LONGEST_SAMPLE, model.options.max_audio_length)}
    with model.pool.slot(caller(request).name):
        async with model.pool.resident():
            read = await model.pool.query(lambda id: AdmitMsg(id, JobSpec("voice", values)))
        id = f"voice_{uuid.uuid4().hex}"
        voice = Voice(id, body.name, body.consent, body.ref_text, int(time.time()), read["duration"])
        await server.voices.add(voice, read["sample"])
    return _voice_entry(voice)


@voices_router.delete("/{voice:path}")
async def delete_voice(request: Request, voice: str, model: ModelInUrl) -> Data:
    """Delete an uploaded voice, by its id or its name."""
    server, served = context(request), choose_model(request, model, "voice")
    if found := await server.voices.find(voice):
        await server.voices.remove(found[0].id)
        return {"id": found[0].id, "object": "audio.voice.deleted", "deleted": True}
    if voice in own_voices(served):
        raise RequestError("is the model's own; only an uploaded voice can be deleted", "voice")
    raise not_found("voice", voice)


def _voice_entry(voice: Voice) -> Data:
    return voice._asdict() | {"object": "audio.voice", "type": "audio_sample"}

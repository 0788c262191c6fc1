"""The routes under /v1/audio/voices, which list, upload and delete voices."""

import time
import uuid

from fastapi import APIRouter, Request

from impasto.errors import RequestError
from impasto.server.errors import not_found
from impasto.server.http.context import context
from impasto.server.http.openapi import request_docs
from impasto.server.openai.chat.bodies import VoiceUpload
from impasto.server.openai.chat.conversation import capabilities, own_voices, require_uploads
from impasto.server.openai.job_specs import read_body
from impasto.server.protocol import AdmitMsg, Data, JobSpec
from impasto.server.voices import Voice, name_taken

router = APIRouter(prefix="/v1/audio/voices")
_LONGEST_SAMPLE = 60  # seconds


@router.get("")
async def list_voices(request: Request) -> Data:
    """The names that a request can give as its voice, and the uploaded voices in full."""
    server = context(request)
    uploaded = await server.voices.all()
    usable = [voice.name for voice in uploaded] if capabilities(server)["takes_uploaded_voices"] else []
    return {"voices": [*own_voices(server), *usable], "uploaded_voices": [_entry(voice) for voice in uploaded]}


@router.post("", openapi_extra=request_docs(VoiceUpload, keyed=False))
async def upload_voice(request: Request) -> Data:
    """Keep a recording as a voice, for a model that can imitate one."""
    server = context(request)
    body, _ = await read_body(request, VoiceUpload)
    require_uploads(server, "audio_sample")
    if body.name in own_voices(server):
        raise name_taken()
    server.pool.require("ok")
    values = {"audio_sample": body.audio_sample, "max_seconds": min(_LONGEST_SAMPLE, server.options.max_audio_length)}
    with server.pool.slot():
        read = await server.pool.query(lambda id: AdmitMsg(id, JobSpec("voice", values)))
        id = f"voice_{uuid.uuid4().hex}"
        voice = Voice(id, body.name, body.consent, body.ref_text, int(time.time()), read["duration"])
        await server.voices.add(voice, read["sample"])
    return _entry(voice)


@router.delete("/{voice:path}")
async def delete_voice(request: Request, voice: str) -> Data:
    """Delete an uploaded voice, by its id or its name."""
    server = context(request)
    if found := await server.voices.find(voice):
        await server.voices.remove(found[0].id)
        return {"id": found[0].id, "object": "audio.voice.deleted", "deleted": True}
    if voice in own_voices(server):
        raise RequestError("is the model's own; only an uploaded voice can be deleted", "voice")
    raise not_found("voice", voice)


def _entry(voice: Voice) -> Data:
    return voice._asdict() | {"object": "audio.voice", "type": "audio_sample"}

"""Sending a stored output."""

from fastapi import Response

from impasto.errors import RequestError
from impasto.server.errors import ApiError
from impasto.server.http.context import Context
from impasto.server.jobs.store import Record
from impasto.server.openai.replies import file_reply


def output_reply(server: Context, record: Record, index: int, thumbnail: bool = False) -> Response:
    if record.error:
        raise ApiError(409, "job_failed", f"the job failed: {record.error['message']}")
    if record.outcome is None:
        raise ApiError(409, "not_ready", "the job has not finished; wait until its status is completed")
    outputs = record.outcome.outputs
    if not 0 <= index < len(outputs):
        raise RequestError(f"should be from 0 to {len(outputs) - 1}", "index")
    suffix, format = ("thumbnail", "webp") if thumbnail else (outputs[index].format,) * 2
    return file_reply(server.archive.store.file(record.id, index, suffix), format, record.id)

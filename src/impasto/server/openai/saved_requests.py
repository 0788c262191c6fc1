"""What an asynchronous job keeps of its request, so that a client can repeat it."""

from impasto.request import FIELDS, MEDIA_FIELDS
from impasto.server.jobs.record import SavedRequest
from impasto.server.openai.bodies import Visual
from impasto.server.protocol import Data, JobSpec

_FILE_FIELDS = {name for field in MEDIA_FIELDS for name in FIELDS[field].http_names}


def saved_request(body: Visual, model: str, spec: JobSpec) -> SavedRequest:
    """Return the body without its files, and with the model, seed and LoRAs that the server chose for its spec."""
    given = body.model_dump(exclude_unset=True, exclude_none=True)
    given |= {"model": model, "seed": spec.values["seed"], "lora": spec.values["lora"]}
    if "diffusers_kwargs" in given:  # only the spec tells a file's URL from text, as it holds the file's bytes
        given["diffusers_kwargs"] = spec.values["diffusers_kwargs"]
    fields: Data = {}
    files: list[str] = []
    for name, value in given.items():
        if isinstance(value, dict) and name not in _FILE_FIELDS:
            fields[name] = {key: item for key, item in value.items() if not _holds_file(item)}
            files += [f"{name}.{key}" for key in value if key not in fields[name]]
        elif name in _FILE_FIELDS or _holds_file(value):
            files.append(name)
        else:
            fields[name] = value
    return SavedRequest(fields, files)


def _holds_file(value: object) -> bool:
    if isinstance(value, dict | list | tuple):
        return any(map(_holds_file, value.values() if isinstance(value, dict) else value))
    return isinstance(value, bytes)

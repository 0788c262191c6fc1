"""The option of `impasto generate` that names a table, and the checks of other flags beside it. It needs no torch."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import Field

from impasto.errors import RequestError
from impasto.request import Request
from impasto.request_rows import PATH_FIELDS
from impasto.utils.schema import Schema, UserPath, listed


class BatchOptions(Schema):
    """The option that runs a table of requests."""

    requests: UserPath | None = Field(
        None, description="a .csv or .jsonl file with a request in each row; the other flags are defaults for its rows"
    )


def row_defaults(flags: Mapping[str, object]) -> dict[str, Any]:
    """Validate the request flags that are given with a table, and return them typed."""
    if flags.get("prompt_path") is not None:
        raise RequestError("cannot be given with --requests; put the prompts in its rows", "prompt_path")
    rows_image = {"image_path": "-"} if "mask_path" in flags else {}  # the rows may bring what a mask needs
    request = Request.parse(rows_image | dict(flags))
    if len(request.prompts) > 1:
        raise RequestError("is the default for rows, so it takes one prompt; put the others in the table", "prompt")
    for name in flags.keys() & PATH_FIELDS:
        if any(
            isinstance(path, str) and os.path.exists(path) and Path(path).is_fifo()
            for path in listed(flags[name]) or ()
        ):
            raise RequestError("is a pipe, which each row would have to read again; give a file", name)
    return {name: value for name, value in request.given().items() if name in flags}

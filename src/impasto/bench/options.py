"""The options of `impasto bench`."""

from typing import Annotated, Literal

from pydantic import Field

from impasto.utils.schema import Int, Schema, UserPath, one_or_many

ContenderName = Literal["stock", "stock-compiled", "plain", "speed", "given", "given-speed"]
DEFAULT_ROUNDS = 5


class ComparisonOptions(Schema):
    """The options of `impasto bench model`."""

    contenders: Annotated[list[ContenderName], Field(min_length=1), one_or_many] | None = Field(
        None, description="run only these, and compare them with the first"
    )
    rounds: Int | None = Field(
        None, ge=1, le=10_000, description=f"timed requests (default: {DEFAULT_ROUNDS}, or one for each prompt if more)"
    )
    # A prompt's length may be a shape to compile for.
    warmup_requests: Int | None = Field(None, ge=1, le=10_000, description="untimed requests (default: one a prompt)")
    interleave: bool = Field(False, description="keep all contenders loaded, and take turns in each round")
    output_file: UserPath | None = Field(None, description="write the results to this JSON file")

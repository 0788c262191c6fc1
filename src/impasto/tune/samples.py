"""The runs of a tuning: its rows, and their division among fitting, choosing and testing."""

import functools
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from impasto.engine.processor import RequestProcessor
from impasto.errors import RequestError
from impasto.media.formats import gives_latents
from impasto.models.sampling.resolve import ResolvedRequest
from impasto.request import ACCELERATOR_FIELDS, MAX_SEED, Request, read_prompts
from impasto.request_rows import read_rows, row_error
from impasto.tune.store import row_key

MAX_ROWS = 384  # a third of them are enough for a long test, and each holds its decoded images
_PROMPTLESS_ROWS = 3  # one for each purpose


@dataclass(frozen=True)
class Sample:
    """One output of one row."""

    resolved: ResolvedRequest
    key: str  # names its results on the disk
    is_timed: bool = False  # it has the device to itself, where others share batches


@dataclass(frozen=True)
class GivenRow:
    """A row's values, over those that are common to all."""

    values: dict[str, object]
    locate: Callable[[RequestError], RequestError] | None = None  # names the row in an error; a prompt needs none


class Rows:
    """The requests that stand for the user's work. No row or seed that is fitted on is also scored.

    The rows are dealt in turn to fitting, validation and testing. If nothing is tested, validation takes those too.
    """

    TIMED = 4

    def __init__(self, rows: Sequence[ResolvedRequest], has_test: bool) -> None:
        self.all = list(rows)
        self._keys = [row_key(row) for row in rows]
        fitting, validation, test = (list(range(first, len(rows), 3)) for first in range(3))
        self._fitting, self._test = fitting, test
        self._validation = validation if has_test else validation + test

    @property
    def largest(self) -> Request:
        """The row that needs the most memory, as far as its request tells."""
        requests = [row.request for row in self.all]
        return max(requests, key=lambda each: (each.height or 1) * (each.width or 1) * (each.num_frames or 1))

    @property
    def test_rows(self) -> int:
        """The number of rows to test on, or 0 if seeds are all that sets any two runs apart."""
        return len(self._test) if len(set(self._keys)) > 1 else 0

    def sizes(self, outputs: int) -> tuple[int, int]:
        """Return the numbers of fitting and validation runs with `outputs` for each row."""
        if self.all[0].request.prompt is None and len(set(self._keys)) == 1:
            return outputs // 2, outputs - outputs // 2
        return outputs * len(self._fitting), outputs * len(self._validation)

    def fitting(self, count: int) -> list[Sample]:
        return [self._sample(self._fitting, number) for number in range(count)]

    def validation(self, count: int) -> list[Sample]:
        return [self._sample(self._validation, number, number < self.TIMED) for number in range(count)]

    def test(self, start: int, count: int) -> list[Sample]:
        return [self._sample(self._test, number) for number in range(start, start + count)]

    def _sample(self, indexes: Sequence[int], number: int, is_timed: bool = False) -> Sample:
        """Every row's first seed comes before any second. A seed does not depend on the goal, so runs are reused."""
        repeat, index = number // len(indexes), indexes[number % len(indexes)]
        row = self.all[index]
        seed = ((row.request.seed or 0) + repeat * len(self.all) + index) % (MAX_SEED + 1)
        request = row.request.but(seed=seed, num_outputs_per_prompt=1)
        return Sample(replace(row, request=request), f"{self._keys[index]}-{seed}", is_timed)


def read_requests(common: Request, requests: Path | Sequence[Mapping[str, object]] | None) -> list[GivenRow]:
    """Return the rows in `requests`, or else one for each of the common request's prompts."""
    values = common.given()
    if requests is None:
        path = values.pop("prompt_path", None)
        prompts = list(dict.fromkeys(read_prompts(path) if path else common.prompts))
        return [
            GivenRow(values | {"prompt": each}) for each in prompts * (_PROMPTLESS_ROWS if prompts == [None] else 1)
        ]
    if common.prompt_path or len(common.prompts) > 1:
        raise RequestError("cannot be given with several prompts; put those in its rows", "requests")
    if isinstance(requests, Path):
        rows = read_rows(requests)
        return [GivenRow(values | row.values, functools.partial(row_error, requests, row.number)) for row in rows]
    if not (requests and all(isinstance(row, Mapping) for row in requests)):
        raise RequestError("should be a file, or a list of maps of request fields", "requests")
    return [GivenRow(values | dict(row), functools.partial(_item_error, k)) for k, row in enumerate(requests)]


def admit_rows(processor: RequestProcessor, given: Sequence[GivenRow], has_test: bool) -> Rows:
    """Validate the rows for one step count. That needs no weights."""
    # A file is often sorted, or cycles through sizes or styles, and each purpose must get a fair sample of it.
    first, others = given[:3], given[3:]
    rows: list[ResolvedRequest] = []
    for row in (*first, *random.Random(0).sample(others, min(len(others), MAX_ROWS - len(first)))):
        try:
            rows.append(_admit(processor, row.values, has_test))
            _check_same_steps(processor, rows[0], rows[-1])
        except RequestError as error:
            if row.locate is None:
                raise
            raise row.locate(error) from error
    field, what = ("requests", "rows") if given[0].locate else ("prompt", "prompts")
    if given[0].locate:  # a repeated row must not be both fitted on and scored
        rows = list({row_key(row): row for row in rows}.values())
    if len(rows) < 2:
        raise RequestError(f"tuning needs 2 different {what} or more, to fit on some and score on others", field)
    if len(rows) < 3 and has_test:
        raise RequestError(f"a coverage needs 3 different {what} or more, to fit on, choose on and test on", field)
    return Rows(rows, has_test)


def _item_error(index: int, error: RequestError) -> RequestError:
    return RequestError(f"[{index}]: {error}", "requests")


def _admit(processor: RequestProcessor, values: Mapping[str, object], has_test: bool) -> ResolvedRequest:
    request = Request.parse(values)
    for field in ACCELERATOR_FIELDS:
        if getattr(request, field) is not None:
            raise RequestError("tuning chooses among the built-in accelerators by itself; drop it", field)
    resolved = processor.admit({"seed": 0} | request.given() | {"speedup": 1})
    if gives_latents(resolved.request):
        raise RequestError("tuning measures decoded outputs, not latents; drop it", "output_type")
    if len(resolved.request.prompts) > 1:
        raise RequestError("a row has one prompt; give each its own row", "prompt")
    if has_test and (fixed := resolved.arguments.keys() & {"latents", "generator"}):
        raise RequestError(f"{min(fixed)} makes every seed alike, so no coverage can be tested; drop one", "coverage")
    return resolved


def _check_same_steps(processor: RequestProcessor, first: ResolvedRequest, row: ResolvedRequest) -> None:
    ours, theirs = processor.target(row), processor.target(first)
    differences = {
        "num_inference_steps": ours.num_inference_steps != theirs.num_inference_steps,
        "strength": row.request.strength != first.request.strength,
        "scheduler": (ours.scheduler, ours.scheduler_settings) != (theirs.scheduler, theirs.scheduler_settings),
    }
    for field in filter(differences.get, differences):
        raise RequestError("differs from the first row's, and a plan is for one schedule; tune them apart", field)

"""Collects what is wrong with a set of options, so that one error can list all of it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from impasto.errors import RequestError
from impasto.utils.schema import Schema

MAX_PROBLEMS = 100


class SeveralErrors(RequestError):
    """Several options must change. `errors` has an error for each."""

    errors: Sequence[RequestError] = ()


class Problems:
    """The errors found so far. It raises them at once if there are too many to be worth looking for more."""

    def __init__(self) -> None:
        self.errors: list[RequestError] = []

    def add(self, *errors: RequestError) -> None:
        for error in errors:
            self.errors += error.errors if isinstance(error, SeveralErrors) else [error]
            if len(self.errors) >= MAX_PROBLEMS:
                del self.errors[MAX_PROBLEMS:]
                self.raise_all()

    @contextmanager
    def collecting(self) -> Iterator[None]:
        """Add the RequestError that the block raises, if any, and go on after the block."""
        try:
            yield
        except RequestError as error:
            self.add(error)

    def raise_all(self) -> None:
        if len(self.errors) == 1:
            raise self.errors[0]
        if self.errors:
            fields = {error.field for error in self.errors}
            field = fields.pop() if len(fields) == 1 else None
            parts = [f"({n}) {error.reason if field else error}" for n, error in enumerate(self.errors, 1)]
            several = SeveralErrors(f"{len(parts)} things must change: {' '.join(parts)}", field)
            several.errors = self.errors
            raise several


def errors_in(schema: type[Schema], values: Mapping[str, object]) -> Iterator[RequestError]:
    """Yield an error for each bad field, by parsing again without the fields that were refused."""
    left, dropped = dict(values), list[str]()
    for _ in range(MAX_PROBLEMS):
        try:
            schema.parse(left)
        except RequestError as error:
            is_needed = error.field in schema.model_fields and schema.model_fields[error.field].is_required()
            if not any(name in error.reason.replace("-", "_") for name in dropped if name in schema.model_fields):
                yield error  # otherwise it may only follow from a field that was dropped
            if error.field not in left or is_needed:
                return
            del left[error.field]
            dropped.append(error.field)
        else:
            return

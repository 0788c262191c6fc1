"""Gathers the errors of a table's rows, so that one attempt shows them all."""

from pathlib import Path

from impasto.errors import RequestError
from impasto.request_rows import row_word

_MAX_CAUSES = 20
_MAX_NUMBERS = 5


class TableError(RequestError):
    """Some rows of a table are bad. If there are several, `lines` say what is wrong with which."""

    def __init__(self, message: str, lines: list[str]) -> None:
        super().__init__(message, "requests")
        self.lines = lines


class RowErrors:
    """The bad rows of one table, grouped by their cause."""

    def __init__(self, table: Path) -> None:
        self._table = table
        self._rows: dict[str, list[int]] = {}

    def __bool__(self) -> bool:
        return bool(self._rows)

    def add(self, number: int, error: RequestError) -> None:
        self._rows.setdefault(str(error), []).append(number)

    def raise_if_any(self) -> None:
        causes = sorted((sorted(numbers), cause) for cause, numbers in self._rows.items())
        lines = [f"{self._table}, {self._name(numbers)}: {cause}" for numbers, cause in causes[:_MAX_CAUSES]]
        if len(causes) == 1:
            raise TableError(lines[0], [])
        if causes:
            count, shown = (sum(len(numbers) for numbers, _ in each) for each in (causes, causes[:_MAX_CAUSES]))
            hidden = f", of which {shown:,} are listed above" if shown < count else ""
            cause = f"{self._table} has {count:,} bad {row_word(self._table)}s{hidden}"
            raise TableError(f"{cause}; correct them, as nothing has been run", lines)

    def _name(self, numbers: list[int]) -> str:
        more = f" and {len(numbers) - _MAX_NUMBERS:,} more" if len(numbers) > _MAX_NUMBERS else ""
        return f"{row_word(self._table)}{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers[:_MAX_NUMBERS]))}{more}"

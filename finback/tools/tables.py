"""Reading a CSV file by the separator and header that give the columns which a data set has."""

import csv
import io
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from finback.config import StartupError

SEPARATORS = ",;\t|"
TITLE_CELLS = 2  # a wider row above a table with no header is faulty data, not a title


class Columns(NamedTuple):
    """What a data set's table holds. It may have further columns, and any order with a header."""

    names: tuple[str, ...]
    is_data: Callable[[list[str]], bool] | None = None  # tells a row, if the header is optional
    synonyms: Mapping[str, str] = {}  # from other names that a header may give


class BatchShape(NamedTuple):
    """How one file is written."""

    separator: str
    names: list[str]
    start: int  # the line on which the rows of data may begin


def _column_names(row: list[str], columns: Columns) -> list[str]:
    """Case, and spaces or underscores between words, make no difference."""
    names = [" ".join(cell.replace("_", " ").lower().split()) for cell in row]
    synonyms = {other: name for other, name in columns.synonyms.items() if name not in names}
    return [synonyms.get(name, name) for name in names]


def _rows(path: Path, text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not blank, with the line on which it begins."""
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=True)
    line = 1
    try:
        for row in reader:
            if _filled(row):
                yield line, row
            line = reader.line_num + 1
    except csv.Error as error:
        raise StartupError(f"{path}, line {line}: a quote is misplaced: {error}") from None


def _filled(row: list[str]) -> int:
    return sum(1 for cell in row if cell.strip())


def _layout(path: Path, text: str, separator: str, columns: Columns) -> BatchShape | None:
    """The first header or row of data decides."""
    start = None  # of the first row that is more than a title
    for line, row in _rows(path, text, separator):
        names = _column_names(row, columns)
        if set(columns.names) <= set(names):
            return BatchShape(separator, names, line + 1)
        if start is None and _filled(row) > TITLE_CELLS:
            start = line
        if columns.is_data and columns.is_data(row):
            return BatchShape(separator, list(columns.names), start or line)
    return None


def _fits(row: list[str], names: list[str]) -> bool:
    return len(row) >= _filled(names) and not _filled(row[len(names) :])


def _find_layout(path: Path, text: str, columns: Columns) -> BatchShape:
    """A question may hold any separator, so the one that fits most rows is taken."""
    fitting: Counter[str] = Counter()
    layouts = []
    for separator in SEPARATORS:
        with suppress(StartupError):  # under the wrong separator, quotes seem misplaced
            if layout := _layout(path, text, separator, columns):
                layouts.append(layout)
                rows = _rows(path, text, separator)
                fitting.update(separator for _, row in rows if _fits(row, layout.names))
    if layouts:
        return max(layouts, key=lambda layout: fitting[layout.separator])
    wanted = "a header that names" + (", or a row that holds," if columns.is_data else "")
    first_line = text.strip().partition("\n")[0]
    raise StartupError(
        f"{path} must begin with {wanted} the columns {', '.join(columns.names)}; "
        f"it begins with {first_line[:80]!r}"
    )


def read_table(path: Path, text: str, columns: Columns) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row's line, and its cells by column."""
    separator, names, start = _find_layout(path, text, columns)
    if repeated := [name for name in columns.names if names.count(name) > 1]:
        raise StartupError(f"{path} has two columns named {repeated[0]!r}")
    for line, row in _rows(path, text, separator):
        if line < start or _column_names(row, columns) == names:  # joined files repeat their header
            continue
        if not _fits(row, names):
            raise StartupError(f"{path}, line {line}: {len(row)} fields, not {len(names)}")
        yield line, dict(zip(names, row, strict=False))

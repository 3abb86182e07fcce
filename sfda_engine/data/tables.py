"""CSV files as spreadsheets save and open them."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from sfda_engine.errors import InputError
from sfda_engine.files import read_text

Row = tuple[int, list[str]]
"""A line number and that line's cells."""

_FORMULA = re.compile(r"'*[=+\-@\t\r]")
_NUMBER = re.compile(r"[+-]?\d+(\.\d+)?")


def read_rows(path: Path, delimiter: str) -> list[Row]:
    """The rows that hold anything, their cells stripped."""
    reader = csv.reader(io.StringIO(read_text(path)), delimiter=delimiter, skipinitialspace=True)
    try:
        rows = [(reader.line_num, [_unquoted(cell.strip()) for cell in row]) for row in reader]
    except csv.Error as error:
        raise InputError(f"{path}, line {reader.line_num}: {error}.") from None
    return [(line, cells) for line, cells in rows if any(cells)]


def is_comment(cells: Sequence[str]) -> bool:
    """Only for a row that holds no data: a name may start with # too."""
    return cells[0].startswith("#")


def as_csv(rows: Iterable[Sequence[str]]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(_as_text, row) for row in rows)
    return text.getvalue()


def _as_text(cell: str) -> str:
    """A leading apostrophe keeps a spreadsheet from running a name as a formula."""
    return f"'{cell}" if _FORMULA.match(cell) and not _NUMBER.fullmatch(cell) else cell


def _unquoted(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell

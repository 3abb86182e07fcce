"""Tables of images and labels: which column holds which."""

import contextlib
import re
from pathlib import Path

from sfda_engine.data.suffixes import is_image_name
from sfda_engine.data.tables import Row, is_comment, read_rows
from sfda_engine.errors import InputError, some

Entry = tuple[str, str | None]
"""An image's name, and its label as written."""

_NAME_WORDS = {"id", "path", "filepath", "file", "filename", "fname", "image", "img", "name"}
_LABEL_WORDS = {"label", "labels", "class", "classname", "category", "target"}
_UNLABELLED = ("unlabeled", "unlabelled")
_SAMPLE = 200


def read_manifest(path: Path) -> list[Entry] | None:
    """None if it is no table of images."""

    def fit(rows: list[Row]) -> tuple[int, int]:
        """The right delimiter sets a file name apart in the most rows, and splits every one."""
        widths = [len(cells) for _, cells in rows[:_SAMPLE] if any(map(is_image_name, cells))]
        return len(widths), min(widths, default=len(rows[-1][1]) if rows else 0)

    return entries_of(path, max((read_rows(path, delimiter) for delimiter in ",;\t"), key=fit))


def entries_of(path: Path, rows: list[Row]) -> list[Entry] | None:
    if not (start := _first_image(rows) or _first_id(rows)):
        return None
    first, name_column = start
    above = rows[first - 1][1] if first else []
    header = above if len(above) >= len(rows[first][1]) else None
    by_suffix, body = is_image_name(rows[first][1][name_column]), []
    for line, cells in rows[first:]:
        name = cells[name_column] if name_column < len(cells) else ""
        if cells != header and (is_image_name(name) if by_suffix else name):
            body.append((line, cells))
        elif cells != header and not is_comment(cells):
            raise InputError(f"{path}, line {line}: column {name_column + 1} names no image file.")
    used = {i for _, cells in body for i, cell in enumerate(cells) if cell} - {name_column}
    labels = _labels(path, header, body, sorted(used))
    return [(cells[name_column], label) for (_, cells), label in zip(body, labels, strict=True)]


def _first_image(rows: list[Row]) -> tuple[int, int] | None:
    """The row and column of the first file name."""
    places = (
        (i, j) for i, (_, cells) in enumerate(rows) for j, c in enumerate(cells) if is_image_name(c)
    )
    return next(places, None)


def _first_id(rows: list[Row]) -> tuple[int, int] | None:
    """The same for names without a suffix, which only a header can show."""
    for index, (_, cells) in enumerate(rows[: min(_SAMPLE, len(rows) - 1)]):
        if len(cells) < len(rows[index + 1][1]):
            continue  # A title.
        titles = [_words(cell) for cell in cells]
        named = [
            j for j, words in enumerate(titles) if words & _NAME_WORDS and not words & _LABEL_WORDS
        ]
        # `image_id` beats `id`, which beats `patient_id`.
        named.sort(key=lambda j: (not titles[j] & _NAME_WORDS - {"id", "name"}, len(titles[j])))
        if named and named[0] < len(rows[index + 1][1]):
            return index + 1, named[0]
    return None


def _words(title: str) -> set[str]:
    return {word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", title)}


def _labels(
    path: Path, header: list[str] | None, rows: list[Row], columns: list[int]
) -> list[str | None]:
    if header:
        titles = dict(enumerate(header))
        exact = [i for i, title in titles.items() if title.lower() == "label"]
        if not exact and (decoded := _one_hot(path, titles, rows, columns)):
            return decoded
        columns = exact or [i for i in columns if _words(titles.get(i, "")) & _LABEL_WORDS]
    if len(columns) > 1:
        raise InputError(
            f"{path}: columns {' and '.join(str(i + 1) for i in columns)} could each hold the "
            "labels. Give the file a header line, and call the right one `label`."
        )
    return [_cell(cells, columns[0]) if columns else None for _, cells in rows]


def _one_hot(
    path: Path, titles: dict[int, str], rows: list[Row], columns: list[int]
) -> list[str | None] | None:
    """Labels from a column of 0 and 1 for each class, if the table is of that kind."""
    binary = [i for i in columns if all(_bit(_cell(cells, i)) is not None for _, cells in rows)]
    marked = [[titles.get(i, "") for i in binary if _bit(_cell(cells, i))] for _, cells in rows]
    alone = sum(len(each) == 1 for each in marked)
    named = any(_words(titles.get(i, "")) & _LABEL_WORDS for i in columns)
    if binary and not named:
        _refuse_spoilt_bits(path, rows, [i for i in columns if i not in binary])
    if len(binary) < 2 or (
        alone < len(rows) if named else 2 * alone <= len(rows) and binary != columns
    ):
        return None
    if named and any(_words(titles.get(i, "")) <= _LABEL_WORDS for i in columns if i not in binary):
        return None
    for (line, _), each in zip(rows, marked, strict=True):
        if len(each) > 1:
            raise InputError(f"{path}, line {line}: an image has one class, not {some(each)}.")
    return [each[0] if each and each[0].lower() not in _UNLABELLED else None for each in marked]


def _bit(cell: str) -> bool | None:
    """None if it is neither 0 nor 1. An empty cell is 0."""
    with contextlib.suppress(ValueError):
        return {0.0: False, 1.0: True}.get(float(cell.replace(",", ".") or 0))
    return {"false": False, "true": True}.get(cell.lower())


def _refuse_spoilt_bits(path: Path, rows: list[Row], columns: list[int]) -> None:
    """One stray word would otherwise hide a class's column, and leave its images unlabelled."""
    for column in columns:
        filled = [(line, cell) for line, cells in rows if (cell := _cell(cells, column))]
        others = [(line, cell) for line, cell in filled if _bit(cell) is None]
        if 2 * len(others) < len(filled) and not all(cell.isdigit() for _, cell in others):
            line, cell = others[0]
            raise InputError(f"{path}, line {line}: column {column + 1} has {cell}, not 0 or 1.")


def _cell(cells: list[str], column: int) -> str:
    return cells[column] if column < len(cells) else ""

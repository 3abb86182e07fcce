"""The phrases that tell a guide's text tower what each class looks like."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path

from sfda_engine.data.classes import class_finder
from sfda_engine.data.tables import Row, is_comment, read_rows
from sfda_engine.errors import InputError, unknown

_SEPARATOR = re.compile(r"\s*[:=,;\t]\s*|\s+")
_NAME, _PHRASE = r"(class|label|category|name)\w*", r"\w*(descr|phrase|prompt|text)\w*"
_HEADER = re.compile(rf"{_NAME}\W+{_PHRASE}", re.I)


def class_phrases(classes: Sequence[str], path: Path | None) -> list[list[str]]:
    """For each class, its lines in a file of `name: phrase`, or else a phrase of its name."""
    find, given = class_finder(classes), [list[str]() for _ in classes]
    for line, cells in _titled_columns(_rows(path)) if path else ():
        text = " ".join(", ".join(filter(None, cells)).split())
        if _HEADER.fullmatch(text):
            continue
        if found := _split(text, find):
            given[found[0]].append(found[1])
        elif find(text.rstrip(":=")) is not None:
            raise InputError(f"{path}, line {line}: {text} has no phrase. Write `name: phrase`.")
        elif not is_comment(cells):
            name = re.split(r"[:=,;\t]", text)[0].strip()
            raise InputError(f"{path}, line {line}: {unknown('class', name, classes)}")
    if path and not any(given):
        raise InputError(f"{path} describes no class. Write lines of `name: phrase`.")
    usual = (f"a photo of a {name.replace('_', ' ')}." for name in classes)
    return [phrases or [phrase] for phrases, phrase in zip(given, usual, strict=True)]


def _rows(path: Path) -> list[Row]:
    """Split by a delimiter that every row has, which also takes off a spreadsheet's quotes."""
    tables = [read_rows(path, delimiter) for delimiter in "\t;,"]
    split = (rows for rows in tables if all(len(c) > 1 or is_comment(c) for _, c in rows))
    return next(split, tables[0])


def _titled_columns(rows: list[Row]) -> list[Row]:
    """Only the name and the phrase, in that order, where a header says which they are."""
    titles = rows[0][1] if rows else []
    names, phrases = (
        [column for column, title in enumerate(titles) if re.fullmatch(kind, title, re.I)]
        for kind in (_NAME, _PHRASE)
    )
    if len(names) != 1 or len(phrases) != 1 or (names + phrases, len(titles)) == ([0, 1], 2):
        return rows  # With just those two, an unquoted phrase may hold the delimiter.
    return [(line, [cells[i] for i in names + phrases if i < len(cells)]) for line, cells in rows]


def _split(text: str, find: Callable[[str], int | None]) -> tuple[int, str] | None:
    """At the longest class name that starts the text, since names may hold spaces and commas."""
    for gap in reversed(list(_SEPARATOR.finditer(text))):
        if (position := find(text[: gap.start()])) is not None and text[gap.end() :]:
            return position, text[gap.end() :]
    return None

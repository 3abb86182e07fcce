"""A file of known class shares."""

import re
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from sfda_engine.data.classes import class_finder
from sfda_engine.data.tables import is_comment, read_rows
from sfda_engine.errors import InputError, unknown

_GROUPED = r"[1-9]\d{0,2}(?P<mark>[.,' \u00a0\u202f])\d{3}(?:(?P=mark)\d{3})*"
_NUMBER = re.compile(rf"({_GROUPED}|\d+[.,]?\d*(?:e[-+]?\d+)?|\.\d+) *%?", re.IGNORECASE)


def read_class_prior(path: Path, classes: Sequence[str]) -> Tensor:
    """(classes,) from lines of `name share`, on any scale. A class left out has no images."""
    find = class_finder(classes)

    def names(cells: list[str]) -> list[str]:
        return [cell for cell in cells if find(cell) is not None]

    tables = [read_rows(path, delimiter) for delimiter in ";\t,"]
    tables.append([(line, cells[0].rsplit(maxsplit=1)) for line, cells in tables[1]])
    rows = max(tables, key=lambda t: (sum(bool(names(c)) for _, c in t), sum(len(c) for _, c in t)))
    found: dict[int | None, tuple[int, str]] = {}
    for line, cells in rows:
        name = next(iter(names(cells)), None)
        if name is not None:
            cells.remove(name)
        numbers = [match[1] for cell in cells if (match := _NUMBER.fullmatch(cell))]
        if name is None and (is_comment(cells) or not (numbers or found)):
            continue  # Or a title or a header.
        if name is None:
            raise InputError(f"{path}, line {line}: {unknown('class', cells[0], classes)}")
        if len(numbers) != 1:
            raise InputError(f"{path}, line {line}: {name} needs one share, of 0 or more.")
        if find(name) in found:
            raise InputError(f"{path}, line {line}: {name} is given twice.")
        found[find(name)] = line, numbers[0]
    written = [text for _, text in found.values()]
    values = {at: _value(text, written, f"{path}, line {n}") for at, (n, text) in found.items()}
    shares = torch.tensor([values.get(position, 0.0) for position in range(len(classes))])
    if not shares.sum() > 0:
        raise InputError(f"{path} gives no class a share. Write a line of `name share` for each.")
    return shares / shares.sum()


def _value(text: str, written: list[str], place: str) -> float:
    """In `1,200` the mark may group thousands or start decimals. The file's other numbers may tell,
    and if all are of that form, the shares are the same either way."""
    if not (grouped := re.fullmatch(_GROUPED, text)):
        return float(text.replace(",", "."))
    mark, alike = grouped["mark"], [each for each in written if re.fullmatch(_GROUPED, each)]
    if mark in ".," and text.count(mark) == 1:
        if any(mark in each for each in written if each not in alike):
            return float(text.replace(",", "."))
        if len(alike) < len(written) and all(each.count(mark) < 2 for each in alike):
            raise InputError(
                f"{place}: {text} may be {text.replace(mark, '')} or a fraction. Write counts "
                "with no separator, and fractions with more or fewer than three decimals."
            )
    return float(text.replace(mark, ""))

"""A file of known class shares."""

import re
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from sfda_engine.data.classes import canonical
from sfda_engine.data.tables import read_rows
from sfda_engine.errors import InputError, unknown

_NUMBER = re.compile(r"(\d+[.,]?\d*(?:e-?\d+)?|\.\d+) *%?", re.IGNORECASE)


def read_shares(path: Path, classes: Sequence[str]) -> Tensor:
    """(classes,) from lines of `name share`, on any scale. A class left out has no images."""
    index = {canonical(name): position for position, name in enumerate(classes)}

    def names(cells: list[str]) -> list[str]:
        return [cell for cell in cells if canonical(cell) in index]

    tables = [read_rows(path, delimiter) for delimiter in ";\t,"]
    tables.append([(line, cells[0].rsplit(maxsplit=1)) for line, cells in tables[1]])
    rows = max(tables, key=lambda t: (sum(bool(names(c)) for _, c in t), sum(len(c) for _, c in t)))
    found: dict[int, float] = {}
    for line, cells in rows:
        name = next(iter(names(cells)), None)
        if name is not None:
            cells.remove(name)
        numbers = [match[1] for cell in cells if (match := _NUMBER.fullmatch(cell))]
        if name is None and not numbers and not found:
            continue  # A title or a header.
        if name is None:
            raise InputError(f"{path}, line {line}: {unknown('class', cells[0], index)}")
        if len(numbers) != 1:
            raise InputError(f"{path}, line {line}: {name} needs one share, of 0 or more.")
        if index[canonical(name)] in found:
            raise InputError(f"{path}, line {line}: {name} is given twice.")
        found[index[canonical(name)]] = float(numbers[0].replace(",", "."))
    shares = torch.tensor([found.get(position, 0.0) for position in range(len(classes))])
    if not shares.sum() > 0:
        raise InputError(f"{path} gives no class a share. Write a line of `name share` for each.")
    return shares / shares.sum()

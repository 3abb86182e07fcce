"""A file of known class shares."""

import re
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from sfda_engine.data.classes import canonical
from sfda_engine.errors import InputError, unknown
from sfda_engine.files import read_text

_LINE = re.compile(r'"?(.+?)"?[\s,;:]+"?(\d+\.?\d*(?:e-?\d+)?|\.\d+)\s*%?"?[\s,;]*', re.IGNORECASE)


def read_shares(path: Path, classes: Sequence[str]) -> Tensor:
    """(classes,) from lines of `name share`, on any scale. A class left out has no images."""
    index = {canonical(name): position for position, name in enumerate(classes)}
    found: dict[int, float] = {}
    for number, line in enumerate(map(str.strip, read_text(path).split("\n")), start=1):
        match = _LINE.fullmatch(line.replace(",", ".") if ";" in line else line)
        if match and canonical(match[1]) in index:
            position = index[canonical(match[1])]
            if position in found:
                raise InputError(f"{path}, line {number}: {match[1]} is given twice.")
            found[position] = float(match[2])
        elif line.strip(",; \t") and not line.startswith("# "):
            if match:
                raise InputError(f"{path}, line {number}: {unknown('class', match[1], index)}")
            # What stands above the first share, and names no class, is a title or a header.
            if found or canonical(re.split("[,;:\t]", line)[0]) in index:
                raise InputError(f"{path}, line {number}: expected `name share`, not {line!r}.")
    shares = torch.tensor([found.get(position, 0.0) for position in range(len(classes))])
    if not shares.sum() > 0:
        raise InputError(f"{path} gives no class a share. Write a line of `name share` for each.")
    return shares / shares.sum()

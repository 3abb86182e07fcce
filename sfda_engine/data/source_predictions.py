"""Another model's outputs for the target, as `predict --probabilities` writes them."""

from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from sfda_engine.data.class_lists import read_classes
from sfda_engine.data.tables import is_comment, read_rows
from sfda_engine.errors import InputError, some


@dataclass(frozen=True)
class SourcePredictions:
    path: Path
    classes: list[str]
    rows: dict[str, int]
    probabilities: Tensor

    def of(self, names: list[str]) -> Tensor:
        """(len(names), classes) probabilities."""
        if missing := [name for name in names if name not in self.rows]:
            raise InputError(f"{self.path} has no row for these target images: {some(missing)}.")
        return self.probabilities[[self.rows[name] for name in names]]


def read_source_predictions(path: Path) -> SourcePredictions:
    for delimiter in ",;\t":
        table = read_rows(path, delimiter)
        starts = [
            i for i, (_, row) in enumerate(table) if "path" in map(str.lower, row) and row[1:]
        ]
        if starts:
            break
    if not starts or table[starts[0]][1][1:] == ["label", "confidence"]:
        raise InputError(
            f"{path} must have a header of `path` and a column a class, "
            "as `predict --probabilities` writes it."
        )
    header = table[starts[0]][1]
    column = [title.lower() for title in header].index("path")
    classes = read_classes(header[:column] + header[column + 1 :], f"the header of {path}")
    rows: dict[str, int] = {}
    values: list[Tensor] = []
    for line, cells in (row for row in table[starts[0] + 1 :] if row[1] != header):
        name = cells.pop(column) if column < len(cells) else ""
        try:
            numbers = [float(cell.replace(",", ".")) for cell in cells if cell]
        except ValueError:
            numbers = []
        if not numbers and is_comment([name, *cells]):
            continue
        if len(numbers) != len(classes) or min(numbers) < 0 or not abs(sum(numbers) - 1) < 0.05:
            raise InputError(
                f"{path}, line {line}: expected probabilities that add up to 1, for "
                f"{some(classes)}. Every column but `path` must be a class."
            )
        rows[name.replace("\\", "/")] = len(values)
        values.append(torch.tensor(numbers) / sum(numbers))
    if not values:
        raise InputError(f"{path} has a header but no rows.")
    return SourcePredictions(path, classes, rows, torch.stack(values))

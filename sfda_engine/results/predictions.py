"""Predictions, and their CSV form."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from torch import Tensor

from sfda_engine.data.tables import as_csv
from sfda_engine.files import write_atomically


@dataclass(frozen=True)
class Predictions:
    """One entry for each readable image. `skipped` says why any other could not be read.

    Attributes:
        probabilities: (images, classes), if they were asked for.
    """

    paths: list[str]
    labels: list[str]
    confidence: list[float]
    classes: list[str]
    probabilities: Tensor | None = None
    skipped: dict[str, str] = field(default_factory=dict)

    def csv(self) -> str:
        return as_csv(self._rows())

    def save(self, path: Path) -> None:
        write_atomically(path, self.csv())

    def _rows(self) -> Iterator[list[str]]:
        if self.probabilities is None:
            yield ["path", "label", "confidence"]
            for path, label, sure in zip(self.paths, self.labels, self.confidence, strict=True):
                yield [path, label, f"{sure:.4f}"]
        else:
            yield ["path", *self.classes]
            for path, row in zip(self.paths, self.probabilities, strict=True):
                yield [path, *(f"{value:.6g}" for value in row.tolist())]

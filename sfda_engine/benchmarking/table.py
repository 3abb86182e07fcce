"""From finished cells to a table's lines."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from statistics import fmean, stdev

import safetensors.torch
import torch
from torch import Tensor

from sfda_engine.benchmarking.rows import Row
from sfda_engine.benchmarking.suites import Suite
from sfda_engine.benchmarking.tasks import Tasks
from sfda_engine.results.folder import RunFolder
from sfda_engine.results.summary import Result

MEAN = "mean"


@dataclass(frozen=True)
class Cell:
    """One run, or why it failed."""

    result: Result | None
    per_class: bool = False
    error: str = ""

    @property
    def score(self) -> float | None:
        if self.result is None:
            return None
        return (
            self.result.mean_class_accuracy_after if self.per_class else self.result.accuracy_after
        )

    def __str__(self) -> str:
        if self.result is None or self.score is None:
            return f"failed. {self.error or 'The target has no labels to score with.'}"
        return f"{self.score:.1f}" + f" ({self.result.verdict})" * (
            self.result.verdict != "adapted"
        )


@dataclass(frozen=True)
class Score:
    """In percent: the mean over seeds, and their standard deviation if there are several."""

    mean: float
    spread: float | None = None


@dataclass(frozen=True)
class Line:
    """`scores` are by task and `mean`; None where a run failed. `seconds` is a run's mean."""

    title: str
    guide: str | None
    scores: dict[str, Score | None]
    seconds: float | None = None


@dataclass(frozen=True)
class Table:
    caption: str
    columns: list[str]
    lines: list[Line]
    failures: list[str] = field(default_factory=list)


def ensemble_pick(probabilities: Sequence[Tensor]) -> int:
    """EnsV (Hu et al.): of several (n, classes), the one that agrees most with their mean."""
    stacked = torch.stack(list(probabilities)).float()
    return int((stacked.argmax(dim=2) == stacked.mean(dim=0).argmax(dim=1)).sum(dim=1).argmax())


def make_table(
    suite: Suite,
    found: Tasks,
    rows: Sequence[Row],
    seeds: int,
    cells: Mapping[tuple[int, str, int], Cell],
    as_published: bool,
) -> Table:
    """`cells` are by row index, task and seed."""
    tasks, lines = [task.name for task in found.tasks], []
    order = sorted(range(len(rows)), key=lambda index: rows[index].guide is not None)
    for (method, guide), group in groupby(order, lambda i: (rows[i].method, rows[i].guide)):
        indices = list(group)
        runs = {
            task: [[cells[i, task, seed] for i in indices] for seed in range(seeds)]
            for task in tasks
        }
        for position, index in enumerate(indices):
            own = {task: [each[position] for each in by_seed] for task, by_seed in runs.items()}
            lines.append(_line(rows[index].title, guide, own))
        if len(indices) > 1:
            for title, pick in {
                "picked by EnsV": _by_ensv,
                "oracle: picked by labels": _by_labels,
            }.items():
                picked = {task: [pick(each) for each in by_seed] for task, by_seed in runs.items()}
                lines.append(Line(f"{method} ({title})", guide, _line("", guide, picked).scores))
        elif as_published and not guide and not rows[indices[0]].settings:
            lines += _published(rows[indices[0]], suite, [*tasks, *[MEAN] * found.whole])
    metric = "Mean class accuracy" if suite.per_class else "Accuracy"
    spread = f"mean ± standard deviation over {seeds} seeds" if seeds > 1 else "one seed"
    failures = [
        f"{task} {rows[index].title}, seed {seed}: {cell}"
        for (index, task, seed), cell in cells.items()
        if cell.score is None
    ]
    caption = f"{suite.title}. {metric} (%) of the last model, {spread}."
    return Table(caption, [*tasks, MEAN], lines, failures)


def _line(title: str, guide: str | None, runs: Mapping[str, list[Cell]]) -> Line:
    values = {task: [cell.score for cell in cells] for task, cells in runs.items()}
    values[MEAN] = [
        None if None in each else fmean(each) for each in zip(*values.values(), strict=True)
    ]
    times = [c.result.seconds["total"] for cells in runs.values() for c in cells if c.result]
    scores = {column: _score(each) for column, each in values.items()}
    return Line(title, guide, scores, fmean(times) if times else None)


def _score(values: list[float | None]) -> Score | None:
    known = [value for value in values if value is not None]
    if len(known) < len(values):
        return None
    return Score(fmean(known), stdev(known) if len(known) > 1 else None)


def _by_labels(cells: list[Cell]) -> Cell:
    return max(cells, key=lambda cell: cell.score or 0)


def _by_ensv(cells: list[Cell]) -> Cell:
    done = [(cell, RunFolder(cell.result.folder)) for cell in cells if cell.result]
    outputs = [safetensors.torch.load_file(folder.probabilities)["target"] for _, folder in done]
    return done[ensemble_pick(outputs)][0] if done else cells[0]


def _published(row: Row, suite: Suite, columns: list[str]) -> list[Line]:
    whole = [s.manifest for s in row.selections if s.name == row.method and s.parts is None]
    figures = whole[0].published.get(suite.preset or "", {}) if whole else {}
    scores: dict[str, Score | None] = {c: Score(figures[c]) for c in columns if c in figures}
    return [Line(f"{row.method} (published)", None, scores)] if scores else []

"""From finished cells to a table's lines."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from statistics import fmean, stdev
from typing import Any

import torch
from torch import Tensor

from sfda_engine.benchmarking.cells import Cell
from sfda_engine.benchmarking.label_budget import ROUNDS
from sfda_engine.benchmarking.record import Record
from sfda_engine.benchmarking.rows import Help, Row, titles
from sfda_engine.benchmarking.study import Study
from sfda_engine.benchmarking.tasks import Task, Tasks
from sfda_engine.data.classes import UNKNOWN

MEAN = "mean"
STOPPED = "†"
_HARM = -3
"""A loss of more points than this is more than the noise of a few hundred images."""

Runs = Mapping[str, Mapping[int, Cell]]
"""A line's cells by task and seed. One that has not run is absent."""
Figure = Callable[[list[Cell]], float | None]


@dataclass(frozen=True)
class Score:
    """In percent: the mean over `seeds`, and their standard deviation if there are several.

    The guard `stopped`, or would have stopped, so many of the runs behind it.
    """

    mean: float
    spread: float | None = None
    stopped: int = 0
    seeds: int | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Line:
    """Attributes:
    scores: By column. None where a run failed, and absent where none has run.
    seconds: A run's mean.
    labels: The target labels that it had, in words.
    difference: The mean of its scores less those of the row `against`, and its `p_value`.
    """

    title: str
    guide: str | None
    scores: dict[str, Score | None]
    seconds: float | None = None
    labels: str | None = None
    difference: float | None = None
    p_value: float | None = None


@dataclass(frozen=True)
class Table:
    """`cases` is the robustness suite's second table, with each case's gain."""

    caption: str
    columns: list[str]
    lines: list[Line]
    failures: list[str] = field(default_factory=list)
    seeds: int | None = None
    against: str | None = None
    cases: Table | None = None


def ensemble_pick(probabilities: Sequence[Tensor]) -> int:
    """EnsV (Hu et al.): of several (n, classes), the one that agrees most with their mean."""
    stacked = torch.stack(list(probabilities)).float()
    return int((stacked.argmax(dim=2) == stacked.mean(dim=0).argmax(dim=1)).sum(dim=1).argmax())


def paired_test(differences: Sequence[float]) -> float | None:
    """The two-sided p-value of Student's t-test on two or more paired differences."""
    from scipy import stats

    if len(differences) < 2:
        return None
    if not stdev(differences):
        return float(not differences[0])
    return float(stats.ttest_1samp(differences, 0).pvalue)


def make_table(
    study: Study, found: Tasks, record: Record, cell_of: Callable[[Row, Task, int], Cell | None]
) -> Table:
    def runs_of(row: Row) -> Runs:
        seeds = range(record.seeds)
        return {t.name: {n: c for n in seeds if (c := cell_of(row, t, n))} for t in found.tasks}

    named = zip(record.rows, titles(record.rows), strict=True)
    rows = sorted(((row, title, runs_of(row)) for row, title in named), key=_section)
    against = next((runs for _, title, runs in rows if title == study.against), None)
    tasks, classes = [task.name for task in found.tasks], _class_columns(study, found)

    def table(columns: list[str], scores: Callable[[Runs], dict], caption: str) -> Table:
        lines = []
        for title, help, runs, kind in _entries(rows, [*tasks, *[MEAN] * found.whole], found):
            line = Line(title, help.guide, kind if isinstance(kind, dict) else scores(runs))
            line = replace(
                line, labels=help.labelled, seconds=_seconds(runs) if kind is True else None
            )
            lines.append(
                _compared(line, runs, against) if against and runs is not against else line
            )
        failures = [
            f"{task} {title}, seed {seed}: {cell}"
            for _, title, runs in rows
            for task, cells in runs.items()
            for seed, cell in cells.items()
            if cell.score is None
        ]
        caption = _caption(caption, study, record, lines)
        return Table(caption, columns, lines, failures, record.seeds, study.against)

    by_task = partial(_by_task, classes=classes)
    if not study.kind.stresses:
        return table([*tasks, MEAN, *classes], by_task, _metric(study))
    what = f"The last model's gain in points on unseen images, in {len(tasks)} cases"
    overall = table(list(_OVERALL), _overall, f"{what} (harmed: by over {-_HARM})")
    return replace(overall, cases=table([*tasks, MEAN, *classes], by_task, what))


def _section(entry: tuple[Row, str, Runs]) -> tuple[str, str, str]:
    help = entry[0].help
    return help.guide or "", help.class_descriptions or "", help.labelled or ""


def _entries(
    rows: Sequence[tuple[Row, str, Runs]], comparable: list[str], found: Tasks
) -> Iterator[tuple[str, Help, Runs, bool | dict[str, Any]]]:
    """Each line's title, help and runs; and if those are its own, or else its published scores."""
    for index, (row, title, runs) in enumerate(rows):
        help, later = row.help, [each for each, _, _ in rows[index + 1 :]]
        yield title, help, runs, True
        figures = {c: Score(row.published[c]) for c in comparable if c in row.published}
        if figures and found.official:
            yield f"{title} (published)", help, {}, figures
        on_target = not any(task.target.test for task in found.tasks)
        if help.labels and on_target:
            counted = _changed(runs, counts_labelled=True)
            yield f"{title} (counting the labelled images)", help, counted, False
        family = [(x, each) for x, _, each in rows if _is_sweep_of(x, row)]
        if len(family) > 1 and family[-1][0] is row:
            for how, pick in {
                "picked by EnsV": _by_ensv,
                "oracle: picked by labels": _by_labels,
            }.items():
                yield f"{row.method} ({how})", help, _picked([x for _, x in family], pick), False
        if help.guide and not help.labelled and all(each.help != help for each in later):
            guided = (_changed(x, predictions="guide") for each, _, x in rows if each.help == help)
            for zero_shot in (x for x in guided if any(_scores(x).values())):
                yield "the guide alone, from the class names", help, zero_shot, False
                break


def _is_sweep_of(first: Row, second: Row) -> bool:
    alike = (first.method, first.help, first.options) == (
        second.method,
        second.help,
        second.options,
    )
    return alike and not (first.name or second.name)


def _changed(runs: Runs, **changes: Any) -> Runs:
    return {t: {n: replace(c, **changes) for n, c in cells.items()} for t, cells in runs.items()}


def _picked(family: Sequence[Runs], pick: Callable[[list[Cell]], Cell]) -> Runs:
    return {
        task: {
            seed: pick([runs[task][seed] for runs in family])
            for seed in cells
            if all(seed in runs[task] for runs in family)
        }
        for task, cells in family[0].items()
    }


def _by_labels(cells: list[Cell]) -> Cell:
    return max(cells, key=lambda cell: -torch.inf if cell.score is None else cell.score)


def _by_ensv(cells: list[Cell]) -> Cell:
    done = [cell for cell in cells if cell.result]
    return done[ensemble_pick([c.read("target")["target"] for c in done])] if done else cells[0]


def _scores(runs: Runs) -> dict[tuple[str, int], float | None]:
    return {(task, seed): c.score for task, cells in runs.items() for seed, c in cells.items()}


def _seconds(runs: Runs) -> float | None:
    times = [c.result.seconds["total"] for x in runs.values() for c in x.values() if c.result]
    return fmean(times) if times else None


def _columns(figures: Mapping[str, tuple[Runs, Figure]]) -> dict[str, Score | None]:
    """Each figure is taken of every seed that has run all its tasks, and then over those seeds."""
    scores: dict[str, Score | None] = {}
    for column, (runs, figure) in figures.items():
        seeds = sorted(set.intersection(*map(set, runs.values())))
        groups = [[cells[seed] for cells in runs.values()] for seed in seeds]
        if any(cell.score is None for group in groups for cell in group):
            scores[column] = None
        elif values := [value for group in groups if (value := figure(group)) is not None]:
            stopped = sum(cell.stopped for group in groups for cell in group)
            spread = stdev(values) if len(values) > 1 else None
            scores[column] = Score(fmean(values), spread, stopped, len(values))
    return scores


def _known(cells: list[Cell]) -> list[float]:
    return [cell.score or 0 for cell in cells]


def _mean(cells: list[Cell]) -> float:
    return fmean(_known(cells))


def _by_task(runs: Runs, classes: Mapping[str, int]) -> dict[str, Score | None]:
    def of_class(index: int, cells: list[Cell]) -> float | None:
        found = [each[index] for cell in cells if index in (each := cell.class_accuracies)]
        return fmean(found) if found else None

    figures: dict[str, tuple[Runs, Figure]] = {t: ({t: runs[t]}, _mean) for t in runs}
    figures |= {MEAN: (runs, _mean)}
    return _columns(figures | {name: (runs, partial(of_class, at)) for name, at in classes.items()})


_OVERALL: dict[str, Figure] = {
    "mean gain": _mean,
    "harmed": lambda cells: sum(gain < _HARM for gain in _known(cells)),
    "worst": lambda cells: min(_known(cells)),
    "worst mean over classes": lambda cells: min(c.weighted_gain(alike=True) or 0 for c in cells),
    "guard alarms": lambda cells: sum(cell.stopped for cell in cells),
}


def _overall(runs: Runs) -> dict[str, Score | None]:
    """The alarms have a column, and so need no mark."""
    scores = _columns({name: (runs, figure) for name, figure in _OVERALL.items()})
    return {name: score and replace(score, stopped=0) for name, score in scores.items()}


def _class_columns(study: Study, found: Tasks) -> dict[str, int]:
    names = [*found.classes, *[UNKNOWN] * (study.protocol == "open")] if study.per_class else []
    return {f"class {name}" if name == MEAN else name: at for at, name in enumerate(names)}


def _compared(line: Line, runs: Runs, against: Runs) -> Line:
    others = _scores(against)
    pairs = [(score, others.get(place)) for place, score in _scores(runs).items()]
    differences = [a - b for a, b in pairs if a is not None and b is not None]
    if not differences:
        return line
    return replace(line, difference=fmean(differences), p_value=paired_test(differences))


def _metric(study: Study) -> str:
    count = study.shared_classes
    protocols = {
        "partial": f"Partial-set: the targets have the first {count} classes. ",
        "open": f"Open-set: the sources have the first {count} classes, and the rest are one. ",
        "multi-source": "Multi-source. ",
    }
    per_class = study.kind.per_class or study.protocol == "open"
    metric = "Mean class accuracy" if per_class else "Accuracy"
    model = f"online, in {study.online} order" if study.online else "of the last model"
    return f"{protocols.get(study.protocol, '')}{metric} (%) {model}"


def _caption(what: str, study: Study, record: Record, lines: Sequence[Line]) -> str:
    seeds = record.seeds
    spread = f"mean ± standard deviation over {seeds} seeds" if seeds > 1 else "one seed"
    notes = {
        f"{STOPPED} The guard would have stopped a run, or did where it is part of the method": any(
            score and score.stopped for line in lines for score in line.scores.values()
        ),
        f"Δ and p: a paired t-test against {study.against}, over tasks and seeds": study.against,
        f"A budget of labels is spent through suggest, in {ROUNDS} rounds": any(
            row.help.labels for row in record.rows
        ),
    }
    sentences = [study.kind.title, f"{what}, {spread}", *(x for x in notes if notes[x])]
    return " ".join(f"{sentence}." for sentence in sentences)

"""`benchmark`: one run for each cell of a table, each in a folder of its own."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

from sfda_engine.benchmarking import formats
from sfda_engine.benchmarking.checkpoints import find_checkpoints
from sfda_engine.benchmarking.derived_sets import check_shared, with_first_classes
from sfda_engine.benchmarking.grid import Grid
from sfda_engine.benchmarking.locks import locked
from sfda_engine.benchmarking.record import Record
from sfda_engine.benchmarking.robustness import Cases
from sfda_engine.benchmarking.rows import Row, make_rows, titles
from sfda_engine.benchmarking.study import Study, read_study
from sfda_engine.benchmarking.table import Table, make_table
from sfda_engine.benchmarking.tasks import Tasks, find_tasks
from sfda_engine.benchmarking.workers import Worker, check_devices, fill_in_processes
from sfda_engine.errors import InputError, unknown
from sfda_engine.files import PathLike, write_atomically
from sfda_engine.progress import Reporter


def benchmark(
    suite: str | None = None, *, config: PathLike | None = None, quiet: bool = False, **options: Any
) -> Table:
    """Run tasks × methods × seeds, or what `out` still lacks of them, and write the table there.

    It takes the options of `sfda-engine benchmark`. In `set`, a list of values is a sweep. A
    `method` may also be a dict, as a `[[row]]` of the `config` file is.
    """
    study, worker = read_study({"suite": suite, **options}, config), Worker.from_torchrun()
    reporter, device = Reporter(quiet or worker.rank > 0), study.options.get("device", "auto")
    check_devices(study.devices, device)
    rows = make_rows(study)
    sources, classes, make_tasks = _find(study, study.task, reporter)
    checkpoints = find_checkpoints(study, sources, classes)
    _check_against(study, Record.read(study).extended(study, rows).rows)

    Record.add(study, rows)
    asked, grid = make_tasks(), Grid(study, classes, checkpoints, quiet, device)
    work = [
        (f"{task.name} {title}{_helped(row)}, seed {seed}", row, task, seed)
        for task, seed in product(asked.tasks, range(study.seeds))
        for row, title in zip(rows, titles(rows), strict=True)
    ]
    if study.devices > 1:
        fill_in_processes(study.devices, grid, work)
    worker.fill(grid, work)

    with locked(study.folder, study.folder / "table"):
        record, shown = Record.read(study), asked
        if (record.tasks or []) != study.task:
            with contextlib.suppress(InputError):  # An earlier task's data may have gone.
                shown = _find(study, record.tasks or [], Reporter(quiet=True))[2]()
        tasks = [
            task
            for task in shown.tasks
            if not checkpoints or all(source.name in checkpoints for source in task.sources)
        ]
        names = next((each.classes for each in checkpoints.values()), classes)
        table = make_table(study, replace(shown, tasks=tasks, classes=names), record, grid.found)
        for name, each in {"table": table, "cases": table.cases}.items():
            for suffix, text in formats.as_files(each).items() if each else ():
                write_atomically(study.folder / f"{name}.{suffix}", text)
    reporter.conclude(formats.for_screen(table))
    reporter.conclude(f"Saved as table.md, table.csv and table.tex in {study.folder}.")
    return table


def _find(
    study: Study, wanted: Sequence[str], reporter: Reporter
) -> tuple[list[str], list[str], Callable[[], Tasks]]:
    """The source domains, the source models' classes, and what writes the sets that tasks need."""
    if study.kind.stresses:
        cases = Cases.find(study, wanted, reporter)
        sources = list(dict.fromkeys(source for source, _, _ in cases.cases))
        return sources, cases.classes, lambda: cases.tasks(study.folder)
    found = find_tasks(study.kind, study.data, wanted, reporter, study.protocol == "multi-source")
    sources = list(dict.fromkeys(source.name for task in found.tasks for source in task.sources))
    if not (count := study.shared_classes):
        return sources, found.classes, lambda: found
    check_shared(count, found.classes)
    is_open = study.protocol == "open"
    classes = found.classes[:count] if is_open else found.classes
    return sources, classes, lambda: with_first_classes(found, count, is_open, study.folder)


def _check_against(study: Study, rows: Sequence[Row]) -> None:
    if study.against and study.against not in titles(rows):
        raise unknown("row", study.against, titles(rows))


def _helped(row: Row) -> str:
    return " with the guide" * bool(row.help.guide) + " with labels" * bool(row.help.labelled)

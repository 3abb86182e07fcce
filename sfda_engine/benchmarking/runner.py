"""`benchmark`: one run for each cell of a table, each in a folder of its own."""

import hashlib
import json
import os
import re
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path
from typing import Any

from sfda_engine.api.adaptation import execute
from sfda_engine.api.options import IMAGE_OPTIONS, resolve
from sfda_engine.api.request import request
from sfda_engine.benchmarking import formats
from sfda_engine.benchmarking.rows import Row, make_rows, split_settings
from sfda_engine.benchmarking.suites import SUITES, Suite
from sfda_engine.benchmarking.table import Cell, Table, make_table
from sfda_engine.benchmarking.tasks import Task, Tasks, find_tasks
from sfda_engine.errors import InputError, some, unknown
from sfda_engine.files import PathLike, parsing, read_json, read_text, write_atomically
from sfda_engine.hooks.marks import ADAPT
from sfda_engine.plugin.selection import needs
from sfda_engine.progress import Reporter
from sfda_engine.results.folder import RunFolder
from sfda_engine.results.summary import Result

FORMAT_VERSION = 1
_RUNNING = ("device", "devices", "precision")
_FOR_SOURCES = ("backbone", "depth", *IMAGE_OPTIONS, *_RUNNING)
_FOR_CELLS = ("depth", "class_prior", *_RUNNING)
_OPTIONS = {*_FOR_SOURCES, *_FOR_CELLS, "guide", "shots", "preset"}


def benchmark(
    suite: str = "folder",
    *,
    data: PathLike,
    method: str | Sequence[str],
    seeds: int = 3,
    task: str | Sequence[str] = (),
    set: Mapping[str, Any] | Sequence[str] | None = None,
    epochs: int | None = None,
    out: PathLike | None = None,
    quiet: bool = False,
    **options: Any,
) -> Table:
    """Run tasks × methods × seeds, or what `out` still lacks of them, and write the table there.

    It takes the options of `sfda-engine benchmark`. In `set`, a list of values is a sweep.
    """
    if suite not in SUITES:
        raise unknown("suite", suite, SUITES)
    if seeds < 1:
        raise InputError("--seeds is how many runs each cell has, so it must be 1 or more.")
    options = {name: value for name, value in options.items() if value not in (None, [])}
    for name in options.keys() - _OPTIONS:
        raise unknown("option", name, _OPTIONS)
    resolve({**options, "preset": None, "target": "any"}, None, ADAPT)
    source_settings, sweeps = split_settings(set)
    sweeps |= {} if epochs is None else {f"{ADAPT}.epochs": [epochs]}
    rows = make_rows([method] if isinstance(method, str) else method, sweeps, options)
    reporter, data = Reporter(quiet), Path(data).expanduser().resolve()
    found = find_tasks(SUITES[suite], data, [task] if isinstance(task, str) else task, reporter)

    folder = Path(out or Path("runs", f"benchmark-{suite}")).expanduser()
    grid = _Grid(SUITES[suite], found, folder, options, source_settings, reporter)
    grid.claim(data)
    with RunFolder(folder).locked():
        cells = {}
        everything = list(product(found.tasks, range(seeds), enumerate(rows)))
        for number, (each, seed, (index, row)) in enumerate(everything, start=1):
            cell = cells[index, each.name, seed] = grid.cell(row, each, seed)
            title = row.title + " with the guide" * bool(row.guide)
            reporter.say(f"[{number}/{len(everything)}] {each.name} {title}, seed {seed}: {cell}")
        as_published = found.official and not source_settings and grid.follows_the_papers
        table = make_table(grid.suite, found, rows, seeds, cells, as_published)
        for suffix, text in formats.as_files(table).items():
            write_atomically(folder / f"table.{suffix}", text)
    reporter.conclude(formats.for_screen(table))
    reporter.conclude(f"Saved as table.md, table.csv and table.tex in {folder}.")
    return table


@dataclass
class _Grid:
    suite: Suite
    found: Tasks
    folder: Path
    options: dict[str, Any]
    source_settings: dict[str, Any]
    reporter: Reporter
    failed_sources: dict[Path, Exception] = field(default_factory=dict)

    @property
    def presets(self) -> list[str]:
        """Training every layer is the papers' recipe, so it takes their preset unless told not."""
        given = self.options.get("preset")
        if given or self.options.get("depth", "all") != "all":
            return [given] if isinstance(given, str) else list(given or ())
        return [self.suite.preset] if self.suite.preset else []

    @property
    def follows_the_papers(self) -> bool:
        changed = self.options.keys() - {*_RUNNING, "preset", "guide", "depth"}
        whole = self.options.get("depth", "all") == "all"
        return whole and not changed and self.presets == [self.suite.preset]

    def claim(self, data: Path) -> None:
        """Cells are reused by their folder's name, so all that the name leaves out must match."""
        shared = {
            k: str(v) for k, v in self.options.items() if k not in ("device", "devices", "guide")
        }
        shared |= {"suite": self.suite.title, "data": str(data)}
        shared |= {key: str(value) for key, value in self.source_settings.items()}
        path = self.folder / "benchmark.json"
        if not path.exists():
            RunFolder.unused(self.folder, "").path.mkdir(parents=True, exist_ok=True)
            write_atomically(
                path, json.dumps({"format_version": FORMAT_VERSION, "options": shared})
            )
        with parsing(path):
            saved = read_json(path)
            if saved["format_version"] > FORMAT_VERSION:
                raise InputError(f"{path} was written by a newer sfda-engine. Upgrade to go on.")
            changed = {key for key, _ in shared.items() ^ saved["options"].items()}
        if changed:
            raise InputError(
                f"{self.folder} holds a benchmark with another {some(sorted(changed))}. "
                "Give --out a new folder."
            )

    def cell(self, row: Row, task: Task, seed: int) -> Cell:
        given = {name: self.options.get(name) for name in _FOR_CELLS}
        given |= {"plugin": row.method.split(), "set": row.settings, "guide": row.guide}
        given |= {"target": task.target.train, "eval": task.target.test, "seed": seed}
        given["source"] = task.source.train if needs(row.selections, "source") else None
        given["shots"] = self.options.get("shots") if row.uses("labeled_target") else None
        path = self.folder / "cells" / _slug(task.name) / _row_slug(row) / f"seed-{seed}"
        try:
            given |= {"checkpoint": self._source(task, seed), "preset": self.presets}
            return Cell(self._run(path, given, adapting=True), self.suite.per_class)
        except Exception as error:  # Whatever befalls one cell, the others still count.
            return Cell(None, error=f"{type(error).__name__}: {error}")

    def _source(self, task: Task, seed: int) -> Path:
        path = self.folder / "sources" / _slug(task.source.name) / f"seed-{seed}"
        if path in self.failed_sources:
            raise self.failed_sources[path]
        if not RunFolder(path).is_finished:
            self.reporter.say(f"Training the source model on {task.source.name}, seed {seed}.")
            given = {name: self.options.get(name) for name in _FOR_SOURCES}
            given["backbone"] = given["backbone"] or self.suite.backbones.get(task.source.name)
            given |= {"source": task.source.train, "source_validation": task.source.test}
            given |= {"classes": self.found.classes, "set": self.source_settings, "seed": seed}
            try:
                self._run(path, {**given, "preset": self.presets}, adapting=False)
            except Exception as error:
                self.failed_sources[path] = error
                raise
        return path

    def _run(self, path: Path, given: Mapping[str, Any], adapting: bool) -> Result:
        folder = RunFolder(path)
        if folder.is_finished:
            return Result.load(path)
        if folder.snapshot.exists():
            asked = request({name: given[name] for name in ("device", "devices")}, None, None, path)
        else:
            shutil.rmtree(path, ignore_errors=True)
            asked = request(given, path, None, None, adapting)
        return execute(replace(asked, scores_only=adapting), Reporter(quiet=True))


def _slug(name: str) -> str:
    return re.sub(r"[^\w.+=-]+", "_", name.replace("→", "-to-"))


def _row_slug(row: Row) -> str:
    """A plugin file counts by its content, so that an edit is not answered from old cells."""
    files = [s.found.distribution for s in row.selections if s.found.distribution.endswith(".py")]
    settings = sorted((key, str(value)) for key, value in row.settings.items())
    identity = repr((row.method, row.guide, settings, [read_text(Path(file)) for file in files]))
    name = _slug(" ".join(map(os.path.basename, row.method.split())))
    return f"{name[:60]}-{hashlib.sha256(identity.encode()).hexdigest()[:8]}"

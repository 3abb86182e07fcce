"""Running one cell, and the source model that it starts from, unless they are there already."""

import shutil
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from torch import Tensor

from sfda_engine.api.adaptation import execute
from sfda_engine.api.presets import PRESETS
from sfda_engine.api.request import request
from sfda_engine.benchmarking.cells import Cell
from sfda_engine.benchmarking.checkpoints import Checkpoint
from sfda_engine.benchmarking.label_budget import spend_labels
from sfda_engine.benchmarking.locks import locked
from sfda_engine.benchmarking.rows import Row, slug
from sfda_engine.benchmarking.states import State
from sfda_engine.benchmarking.study import FOR_MODELS, Study
from sfda_engine.benchmarking.tasks import Split, Task
from sfda_engine.data.classes import match_labels
from sfda_engine.data.sources import open_images
from sfda_engine.errors import TrainingError
from sfda_engine.files import read_text, write_atomically
from sfda_engine.progress import Reporter
from sfda_engine.results.folder import RunFolder
from sfda_engine.results.summary import Result

_STATE, _FAILURE = ".state", ".failure"
"""Files in a run's folder: the digest of its inputs, and its last error."""


@dataclass
class Grid:
    """`checkpoints` are by source domain. A failure since `started` is not tried again."""

    study: Study
    classes: list[str]
    checkpoints: Mapping[str, Checkpoint]
    quiet: bool
    device: str
    started: float = field(default_factory=time.time)
    _labels: dict[Path, Tensor | None] = field(default_factory=dict)

    def found(self, row: Row, task: Task, seed: int) -> Cell | None:
        """A cell that has run on the data as it now is."""
        path, study = self._path(row, task, seed), self.study
        if error := self._failure(path):
            return Cell(None, error)
        if not (RunFolder(path).is_finished and self._is_current(path, self._state(row, task))):
            return None
        result = Result.load(path)
        # The first release let the guard replace a model, and gave every row the same head.
        changed = row.trains_source or row.options["guard"] == "on" or "Stopped" in result.reason
        if not (path / _STATE).exists() and (changed or study.per_class):
            return None
        wanted = study.kind.stresses or row.help.labels
        return Cell(
            result,
            predictions="online" if study.online else "after",
            per_class=study.kind.per_class or study.protocol == "open",
            gain=study.kind.stresses,
            target_labels=self._target_labels(task) if wanted else None,
        )

    def fill(self, row: Row, task: Task, seed: int, wait: bool) -> Cell | None:
        """The cell, if it was run now. Raises `filelock.Timeout` unless it may `wait`."""
        path, state = self._path(row, task, seed), self._state(row, task)
        with locked(self.study.folder, path, wait):
            if self.found(row, task, seed):
                return None
            self._attempt(path, state, lambda: self._cell_options(row, task, seed))
            for model in path.rglob(RunFolder(path).source_model.name):
                model.unlink()
            return self.found(row, task, seed)

    def _path(self, row: Row, task: Task, seed: int) -> Path:
        return self.study.folder / "cells" / slug(task.name) / row.folder / f"seed-{seed}"

    def _state(self, row: Row, task: Task) -> State:
        given = [self.checkpoints[x.name].path for x in task.sources if self.checkpoints]
        named = [row.options.get("class_prior"), row.help.class_descriptions, *given]
        splits = (*task.sources, task.target)
        return sum((split.state for split in splits), State.of_options(named))

    def _target_labels(self, task: Task) -> Tensor | None:
        if (path := task.target.train) not in self._labels:
            self._labels[path] = match_labels(open_images(path), self._classes(task))
        return self._labels[path]

    def _classes(self, task: Task) -> list[str]:
        return self.checkpoints[task.sources[0].name].classes if self.checkpoints else self.classes

    def _cell_options(self, row: Row, task: Task, seed: int) -> dict[str, Any]:
        study, help, target = self.study, row.help, task.target
        given = {"plugin": row.method.split(), "set": row.settings, **row.options}
        given |= {"target": target.train, "eval": target.test, "open_set": study.protocol == "open"}
        if study.online:  # A test split is then the stream.
            given |= {"target": target.test or target.train, "eval": None, "online": study.online}
        given |= {"guide": help.guide, "class_descriptions": help.class_descriptions}
        given |= {"shots": help.shots, **self._running(seed)}
        given["source"] = [source.train for source in task.sources if row.needs_source]
        if help.labels:
            model = self._model(task.sources[0], seed) | {"seed": seed, "device": self.device}
            name = f"{slug(task.name)}-{slug(help.labels)}-{seed}-{self._state(row, task).digest}"
            with locked(study.folder, folder := study.folder / "labels" / name):
                given["labeled_target"] = spend_labels(
                    help.labels, model, target.train, self._classes(task), folder
                )
        if row.trains_source:
            given = self._source_options(task.sources[0], seed) | given
            given |= {"set": study.source_settings | row.settings}
            given["source"] = [source.train for source in task.sources]
            return given | ({"source_validation": None} if len(task.sources) > 1 else {})
        models = [self._model(source, seed) for source in task.sources]
        return given | models[0] | {"checkpoint": [each["checkpoint"] for each in models]}

    def _running(self, seed: int) -> dict[str, Any]:
        return {
            "seed": seed,
            "device": self.device,
            "precision": self.study.options.get("precision"),
        }

    def _source_options(self, source: Split, seed: int) -> dict[str, Any]:
        study = self.study
        given = {name: study.options.get(name) for name in (*FOR_MODELS, "depth")}
        given["backbone"] = given["backbone"] or study.kind.backbones.get(source.name)
        given |= {"source": source.train, "source_validation": source.test, "classes": self.classes}
        given |= {"preset": [name for name in study.presets if name in PRESETS]}
        return given | {"set": study.source_settings, **self._running(seed)}

    def _model(self, source: Split, seed: int) -> dict[str, Any]:
        """The options that give a run this domain's source model."""
        if self.checkpoints:
            return self.checkpoints[source.name].options
        path = self.study.folder / "sources" / slug(source.name) / f"seed-{seed}"
        with locked(self.study.folder, path):
            ready = RunFolder(path).is_finished and self._is_current(path, source.state)
            if not (ready or self._failure(path)):
                Reporter(self.quiet).say(
                    f"Training the source model on {source.name}, seed {seed}."
                )
                self._attempt(path, source.state, lambda: self._source_options(source, seed))
        if error := self._failure(path):
            raise TrainingError(f"the source model failed. {error}")
        return {"checkpoint": path}

    def _attempt(self, path: Path, state: State, options: Callable[[], dict[str, Any]]) -> None:
        folder = RunFolder(path)
        resumes = folder.snapshot.exists() and (path / _STATE).exists()
        if not (resumes := resumes and self._is_current(path, state)):
            shutil.rmtree(path, ignore_errors=True)
            path.mkdir(parents=True)
            write_atomically(path / _STATE, state.digest)
        (path / _FAILURE).unlink(missing_ok=True)
        try:
            adapting = "plugin" in (given := options())
            if resumes:
                asked = request({"device": self.device}, None, None, path)
            else:
                asked = request(given, path, None, None, adapting)
            execute(replace(asked, scores_only=adapting), Reporter(quiet=True))
        except Exception as error:  # Whatever befalls one cell, the others still count.
            write_atomically(path / _FAILURE, f"{time.time()} {type(error).__name__}: {error}")

    def _failure(self, path: Path) -> str | None:
        when, _, error = _text_of(path / _FAILURE).partition(" ")
        return error if error and float(when) >= self.started else None

    def _is_current(self, path: Path, state: State) -> bool:
        """The first release kept no state, so its runs count if they are newer than their data."""
        if digest := _text_of(path / _STATE):
            return digest == state.digest
        return RunFolder(path).summary.stat().st_mtime > state.modified


def _text_of(path: Path) -> str:
    return read_text(path) if path.exists() else ""

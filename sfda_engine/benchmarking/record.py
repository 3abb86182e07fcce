"""`benchmark.json`: what a folder's cells have in common, and all that was ever asked of it."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field

from pydantic import TypeAdapter

from sfda_engine.benchmarking.locks import locked
from sfda_engine.benchmarking.rows import Row
from sfda_engine.benchmarking.study import Study
from sfda_engine.errors import InputError, some
from sfda_engine.files import parsing, read_json, write_atomically
from sfda_engine.results.folder import RunFolder

FORMAT_VERSION = 2
_NAME = "benchmark.json"


@dataclass(frozen=True)
class Record:
    """`tasks` are as typed. None stands for all of them."""

    options: dict[str, str]
    rows: list[Row] = field(default_factory=list)
    tasks: list[str] | None = field(default_factory=list)
    seeds: int = 0

    @classmethod
    def read(cls, study: Study) -> Record:
        """Cells are reused by their folder's name, so all that the name leaves out must match."""
        path, shared = study.folder / _NAME, study.shared()
        if not path.exists():
            try:
                RunFolder.unused(study.folder, "")
                return cls(shared)
            except InputError:
                if not path.exists():  # Or another process has just made it.
                    raise
        with parsing(path):
            saved = read_json(path)
            if saved["format_version"] > FORMAT_VERSION:
                raise InputError(f"{path} was written by a newer sfda-engine. Upgrade to go on.")
            record = TypeAdapter(cls).validate_python(saved)
        if changed := {key for key, _ in shared.items() ^ record.options.items()}:
            raise InputError(
                f"{study.folder} holds a benchmark with another {some(sorted(changed))}. "
                "Give --out a new folder."
            )
        return record

    def extended(self, study: Study, rows: Sequence[Row]) -> Record:
        kept = [next((row for row in rows if row.replaces(old)), old) for old in self.rows]
        tasks = None if self.tasks is None or not study.task else [*self.tasks, *study.task]
        return Record(
            self.options,
            kept + [row for row in rows if row not in kept],
            tasks and list(dict.fromkeys(tasks)),
            max(self.seeds, study.seeds),
        )

    @classmethod
    def add(cls, study: Study, rows: Sequence[Row]) -> None:
        with locked(study.folder, path := study.folder / _NAME):
            content = asdict(cls.read(study).extended(study, rows))
            write_atomically(path, json.dumps({"format_version": FORMAT_VERSION, **content}))

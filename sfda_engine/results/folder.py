"""A run's folder: its files' names, and care that no run overwrites another."""

import contextlib
import json
import os
import shutil
import time
import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tomli_w

from sfda_engine.errors import InputError, some
from sfda_engine.files import is_run_folder, parsing, read_json, read_text, write_atomically

_SNAPSHOT, _INPUTS, _LOCK = "resume.pt", "inputs.json", ".lock"


@dataclass(frozen=True)
class RunFolder:
    """Of several processes on one run, only one `writes`."""

    path: Path
    writes: bool = True

    @classmethod
    def unused(cls, out: str | os.PathLike[str] | None, name: str) -> RunFolder:
        if out is None:
            out = Path("runs", f"{time.strftime('%Y%m%d-%H%M%S')}-{name}")
            out = out.with_name(f"{out.name}-{os.getpid()}") if out.exists() else out
        folder = cls(Path(out).expanduser())
        folder._check_unused()
        return folder

    @property
    def config(self) -> Path:
        return self.path / "config.toml"

    @property
    def summary(self) -> Path:
        return self.path / "summary.json"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def probabilities(self) -> Path:
        return self.path / "probabilities.safetensors"

    @property
    def source_model(self) -> Path:
        return self.path / "source.safetensors"

    @property
    def snapshot(self) -> Path:
        return self.path / _SNAPSHOT

    @property
    def is_finished(self) -> bool:
        """The summary is the last file that a run writes."""
        return self.summary.exists()

    def member(self, index: int) -> RunFolder:
        path = self.path / "members" / str(index + 1)
        if self.writes:
            path.mkdir(parents=True, exist_ok=True)
        return RunFolder(path, self.writes)

    def create(self, config: Mapping[str, Any]) -> None:
        """Call it while `locked`, so that of two runs on one folder only one writes."""
        if self.writes:
            self._check_unused()
            write_atomically(self.config, tomli_w.dumps(_without_blanks(config)))

    def read_config(self) -> dict[str, Any]:
        with parsing(self.config):
            return tomllib.loads(read_text(self.config))

    def check_resumable(self) -> None:
        """A run writes nothing but its config until it has noted its inputs."""
        others = [path.name for path in self.path.glob("[!.]*") if path != self.config]
        if others and not is_run_folder(self.path):
            raise InputError(
                f"{self.path} holds a {self.config.name}, but no run, and resuming could overwrite "
                f"{some(sorted(others))}. Use --config {self.config} with a new --out."
            )

    def abandon(self) -> None:
        """Undo `create`, so that the same `--out` can be given again."""
        if not self.writes:
            return
        self.tidy()
        for path in (self.config, self.metrics, self.source_model):
            path.unlink(missing_ok=True)
        shutil.rmtree(self.path / "members", ignore_errors=True)
        with contextlib.suppress(OSError):
            (self.path / _LOCK).unlink()
            self.path.rmdir()

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        import filelock

        if not self.writes:
            yield
            return
        try:
            self.path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"cannot create --out {self.path}: {error.strerror}.") from None
        lock = filelock.FileLock(self.path / _LOCK, blocking=False)
        try:
            lock.acquire()
        except filelock.Timeout:
            raise InputError(f"another process is still working in {self.path}.") from None
        try:
            yield
        finally:
            lock.release()
            (self.path / _LOCK).unlink(missing_ok=True)

    def check_inputs(self, fingerprints: list[dict[str, str]]) -> None:
        """Note the data's digests the first time, and refuse any change after that."""
        if not self.writes:
            return
        path = self.path / _INPUTS
        if not path.exists():
            write_atomically(path, json.dumps(fingerprints))
        with parsing(path):
            pairs = zip(read_json(path), fingerprints, strict=True)
            changed = {role for then, now in pairs for role in now if now[role] != then.get(role)}
        if changed:
            raise InputError(
                f"the {some(sorted(changed))} data has changed since {self.path} started, so it "
                f"cannot resume. Put the data back, or start again with --config {self.config}."
            )

    def tidy(self) -> None:
        """Remove what only served resuming."""
        for pattern in (_SNAPSHOT, _INPUTS, ".*.partial"):
            for path in (*self.path.glob(pattern), *self.path.glob(f"members/*/{pattern}")):
                path.unlink()

    def _check_unused(self) -> None:
        if self.config.exists() or self.summary.exists():
            remedy = "" if self.is_finished else f", or finish that one with --resume {self.path}"
            raise InputError(f"{self.path} holds another run. Give --out a new folder{remedy}.")
        if self.path.is_file() or any(self.path.glob("[!.]*")):
            raise InputError(f"{self.path} is not an empty folder. Give --out a new one.")


def _without_blanks(values: Mapping[str, Any]) -> dict[str, Any]:
    """TOML has no null."""
    return {
        key: _without_blanks(value) if isinstance(value, Mapping) else value
        for key, value in values.items()
        if value is not None and value != []
    }

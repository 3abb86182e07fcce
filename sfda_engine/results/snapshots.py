"""The file that an interrupted run resumes from."""

import time
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch import nn

from sfda_engine.errors import InputError
from sfda_engine.files import replacing

FORMAT_VERSION = 2
WORK_PER_SAVE = 30
"""A save waits until this many times its own duration has gone by, so it costs about 3%."""
_BYTES_PER_SECOND = 300e6


class Snapshots:
    def __init__(self, path: Path, model: nn.Module) -> None:
        self.path = path
        guess = sum(value.nbytes for value in model.parameters()) / _BYTES_PER_SECOND
        self._not_before = time.perf_counter() + WORK_PER_SAVE * guess

    @property
    def due(self) -> bool:
        return time.perf_counter() >= self._not_before

    def save(self, state: dict[str, Any]) -> None:
        started = time.perf_counter()
        try:
            with replacing(self.path) as file:
                torch.save({"format_version": FORMAT_VERSION, **state}, file)
        except RuntimeError as error:  # torch reports a full disk as a broken archive.
            raise error.__context__ if isinstance(error.__context__, OSError) else error from None
        ended = time.perf_counter()
        self._not_before = ended + WORK_PER_SAVE * (ended - started)

    def load(self, device: torch.device) -> dict[str, Any] | None:
        if not self.path.exists():
            return None
        try:
            with zipfile.ZipFile(self.path) as archive:  # torch writes checksums, and reads none.
                if archive.testzip():
                    raise zipfile.BadZipFile
            state = torch.load(self.path, map_location=device, weights_only=True)
        except Exception as error:  # A damaged archive raises many kinds.
            raise InputError(
                f"{self.path} is damaged ({type(error).__name__}). Delete it to start over."
            ) from None
        if state["format_version"] > FORMAT_VERSION:
            raise InputError(f"{self.path} was saved by a newer sfda-engine. Upgrade to resume it.")
        if state["format_version"] == 1:
            _upgrade_from_version_1(state["trainer"])
        return state


def _upgrade_from_version_1(trainer: dict[str, Any]) -> None:
    """There one `position` held every part's state."""
    old = trainer.pop("position")
    if reference := old["reference"]:
        reference["rows"] = torch.arange(len(reference["logits"])).to(reference["neighbours"])
    trainer["state"] = {name: old[name] for name in ("stage", "epoch", "modules", "finished")}
    trainer["state"]["source_ready"] = reference is not None
    prior = {"distribution": old["class_prior"], "narrow": old["narrow"]}
    trainer["class_prior"] = {} if old["class_prior"] is None else prior
    sound_at, warning = old["healthy_at"], old["ailment"]
    trainer["guard"] = {"weights": old["healthy"], "sound_at": sound_at, "warning": warning}
    trainer["guard"] |= {"reference": reference or None, "trained": bool(sound_at or warning)}
    trainer["learner"] = {"optimizer": old["optimizer"]}
    trainer["validation"], trainer["notes"] = old["best"], old["notes"]

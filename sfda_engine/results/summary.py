"""What a run found: `summary.json`, and the object that `adapt` returns."""

import json
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import TypeAdapter

from sfda_engine.errors import InputError
from sfda_engine.files import parsing, read_json, write_atomically
from sfda_engine.results.folder import RunFolder

if TYPE_CHECKING:
    from torch import Tensor

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Result:
    """Accuracies are in percent, and None without labels.

    Attributes:
        verdict: `adapted`, `stopped_early` or `kept_source`; `worse` if given labels show a
            loss; `trained` after `train-source`.
        guide: The outside encoder that helped, if one did.
        guide_accuracy: That guide's own on the target, from the class names alone.
        online_accuracy: With `--online`, of the labels that the target's images got as they came.
        labeled_images: How many labelled target images were trained on. They never score.
        guard_warning: Why the guard stopped the run, or would have with `--guard on`.
        scored_on: The first `eval` set, or else `target`: what the accuracies are of.
        change: The paired change in accuracy, in points, with a 95% interval.
        evals: For each `--eval`, its `name`, `accuracy_before`, `accuracy_after` and `change`.
        stages: The accuracy after each stage.
        source_accuracy: On the held-out source images, if the run trained the source model.
        changed_share: The percentage of target images whose label changed.
        seconds: By step, and in `total`.
        skipped: Each unreadable image, with its `set`, `path` and `reason`.
    """

    folder: Path
    verdict: str
    reason: str
    guide: str | None
    scored_on: str | None
    accuracy_before: float | None
    accuracy_after: float | None
    mean_class_accuracy_before: float | None
    mean_class_accuracy_after: float | None
    change: dict[str, int | float] | None
    stages: list[dict[str, Any]]
    source_accuracy: float | None
    confidence_before: float | None
    confidence_after: float | None
    changed_share: float | None
    images: int
    skipped_count: int
    skipped: list[dict[str, str]]
    seconds: dict[str, float]
    versions: dict[str, str]
    evals: list[dict[str, Any]] = field(default_factory=list)
    guide_accuracy: float | None = None
    online_accuracy: float | None = None
    labeled_images: int = 0
    guard_warning: str | None = None

    @classmethod
    def load(cls, folder: str | os.PathLike[str]) -> Result:
        path = RunFolder(Path(folder)).summary
        with parsing(path):
            content = read_json(path)
            if content["format_version"] > FORMAT_VERSION:
                raise InputError(f"{path} was written by a newer sfda-engine. Upgrade to read it.")
            return TypeAdapter(cls).validate_python({**content, "folder": folder})

    def save(self) -> None:
        content = {"format_version": FORMAT_VERSION, **asdict(self)}
        del content["folder"]
        text = json.dumps(content, indent=2, allow_nan=False)
        write_atomically(RunFolder(self.folder).summary, f"{text}\n")

    def state_dict(self) -> dict[str, Tensor]:
        """The adapted weights, ready for `load_state_dict` on the model that was given."""
        from sfda_engine.model.exporting import plain_state_dict
        from sfda_engine.model.storage import read_saved

        return plain_state_dict(read_saved(self.folder))

"""`--labels`: the true labels of just those images that `suggest` asks about."""

import math
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from sfda_engine.api.suggestion import suggest
from sfda_engine.benchmarking.derived_sets import Labelled
from sfda_engine.data.tables import as_csv
from sfda_engine.files import write_atomically

ROUNDS = 3


def spend_labels(
    budget: str, model: Mapping[str, Any], target: Path, classes: Sequence[str], folder: Path
) -> Path:
    """A list of the answers, in `folder`. `budget` is a number of images, or a percentage."""
    if (finished := folder / "labels.csv").exists():
        return finished
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    truth, answers, rows = (
        Labelled.open(target, classes),
        folder / "so-far.csv",
        [("path", "label")],
    )
    share = budget.endswith("%")
    total = math.ceil(float(budget[:-1]) * len(truth.labels) / 100) if share else int(budget)
    for turn in range(min(ROUNDS, total)):
        count = len(range(turn, total, ROUNDS))
        known, out = answers if turn else None, folder / f"round-{turn + 1}.csv"
        asked = suggest(
            target=target, count=count, labeled_target=known, out=out, quiet=True, **model
        )
        rows += [(path, truth.labels[at]) for path, at in zip(asked.paths, asked.rows, strict=True)]
        write_atomically(answers, as_csv(rows))
        if len(asked.paths) < count:
            break
    return answers.rename(finished)

"""`predict` and `evaluate`: any model on any images, in bounded memory."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from sfda_engine.api.options import IMAGE_OPTIONS, MODEL_OPTIONS, resolve
from sfda_engine.api.starting_point import starting_point
from sfda_engine.data.bit_depth import surveyed
from sfda_engine.data.classes import match_labels
from sfda_engine.data.decoding import all_skipped, report_skipped, scan
from sfda_engine.data.images import Images
from sfda_engine.data.sources import ImageSource, open_images
from sfda_engine.errors import InputError, some, unknown
from sfda_engine.files import Output, PathLike, is_model_file
from sfda_engine.heap import reusing_memory
from sfda_engine.hooks.marks import SOURCE
from sfda_engine.model.assembly import settled_preprocessing
from sfda_engine.model.formats import shot_files
from sfda_engine.model.formats.checkpoints import CONFIG, FOLDER_WEIGHTS
from sfda_engine.model.network import Model, combine, decide
from sfda_engine.model.runtime import Runtime
from sfda_engine.model.storage import load_model, model_file
from sfda_engine.progress import Reporter
from sfda_engine.results.predictions import Predictions
from sfda_engine.results.scores import accuracy, class_accuracies, mean_class_accuracy
from sfda_engine.results.verdict import chance_warning
from sfda_engine.training.sampling import own_randomness

_FOLDER_FILES = (
    CONFIG,
    *FOLDER_WEIGHTS,
    *shot_files.FILES,
    "preprocessor_config.json",
    "metadata.csv",
    "metadata.jsonl",
)
"""What is read, besides images, in a model's folder or a set's."""


@dataclass(frozen=True)
class Evaluation:
    """Percentages, over the `images` that have a label."""

    accuracy: float | None
    mean_class_accuracy: float | None
    per_class: dict[str, float]
    images: int
    skipped: dict[str, str]


def predict(
    model: PathLike | nn.Module,
    images: ImageSource,
    *,
    out: PathLike | None = None,
    probabilities: bool = False,
    overwrite: bool = False,
    data_root: PathLike | None = None,
    device: str = "auto",
    quiet: bool = False,
    **options: Any,
) -> Predictions:
    """Label images, and write them to the CSV file `out` if it is given.

    `model` is anything that `adapt` takes as a checkpoint, and `options` its options for one.
    """
    listed, reporter = open_images(images, data_root), Reporter(quiet)
    inputs = [*read_paths([model, images, options.get("classes")]), *listed.files]
    output = None if out is None else Output(Path(out).expanduser(), overwrite, inputs)
    predictions, _, _ = _predict(
        opened_model(model, options, reporter), listed, probabilities, device, reporter
    )
    if output:
        output.write(predictions.csv())
    return predictions


def read_paths(named: Iterable[Any]) -> list[Path]:
    """What may be read of these options' values, besides images."""
    paths = [Path(each).expanduser() for each in named if isinstance(each, str | os.PathLike)]
    return [*paths, *(path / name for path in paths for name in _FOLDER_FILES)]


def opened_model(model: Any, given: dict[str, Any], reporter: Reporter) -> Model:
    given = {name: value for name, value in given.items() if value is not None}
    for name in given.keys() - (known := {*MODEL_OPTIONS, *IMAGE_OPTIONS} - {"flip"}):
        raise unknown("option", name, known)
    on_disk = isinstance(model, str | os.PathLike)
    if isinstance(model, Model) or (
        on_disk and (is_model_file(model_file(model)) or Path(model, "config.toml").exists())
    ):
        loaded = model if isinstance(model, Model) else load_model(model)
        if fixed := sorted(given.keys() - {"white_level"}):
            raise InputError(
                f"a run's model holds its own --{fixed[0].replace('_', '-')}. Leave it out."
            )
        preprocessing = settled_preprocessing(dict(loaded.preprocessing), given)
        return Model(loaded.networks, loaded.classes, preprocessing, loaded.unknown_threshold)
    options = resolve({**given, "checkpoint": model}, None, SOURCE)
    with own_randomness():
        imported, classes = starting_point(options, options.config.checkpoint[0])
    reporter.say(
        f"The model is {imported.description}. It takes {imported.preprocessing.describe()}."
    )
    return Model([imported.network], classes, imported.preprocessing)


def evaluate(
    model: PathLike | nn.Module,
    images: ImageSource,
    *,
    data_root: PathLike | None = None,
    device: str = "auto",
    quiet: bool = False,
    **options: Any,
) -> Evaluation:
    """Score a model on labelled images. `model` and `options` are as for `predict`."""
    listed, reporter = open_images(images, data_root), Reporter(quiet)
    loaded = opened_model(model, options, reporter)
    truth = match_labels(listed, loaded.classes, loaded.unknown_threshold is not None)
    if truth is None:
        raise InputError(
            f"{listed.origin} has no labels among the model's classes ({some(loaded.classes)}). "
            "Give a folder with a sub-folder a class, or a list of `path label` lines."
        )
    predictions, rows, labels = _predict(loaded, listed, False, device, reporter)
    truth = truth[rows]
    per_class, score = class_accuracies(labels, truth), accuracy(labels, truth)
    count = int((truth >= 0).sum())
    if score is not None and (warning := chance_warning(score, count, len(loaded.classes))):
        reporter.say(warning, "yellow")
    return Evaluation(
        score,
        mean_class_accuracy(labels, truth),
        {loaded.labels[index]: value for index, value in per_class.items()},
        count,
        predictions.skipped,
    )


def _predict(
    model: Model, images: Images, keep_probabilities: bool, device: str, reporter: Reporter
) -> tuple[Predictions, Tensor, Tensor]:
    """The predictions, with their rows in the listing and their label indices."""
    skipped: dict[int, str] = {}
    saved = model.preprocessing.white_level
    images = surveyed(images, saved if model.preprocessing.clip else None, saved)
    if images.white_level:
        reporter.say(f"Past 8 bits, white is at {images.white_level}. --white-level sets that.")
    # Filled in place: tensors collected batch by batch would fragment the heap.
    count, done = len(images), 0
    rows, labels = torch.empty(2, count, dtype=torch.long)
    confidence, kept = (
        torch.empty(count),
        torch.empty(count, len(model.classes) * keep_probabilities),
    )
    for chunk_rows, probabilities in _probabilities(model, images, skipped, device, reporter):
        decided, part = (
            decide(probabilities, model.unknown_threshold),
            slice(done, done + len(chunk_rows)),
        )
        rows[part], labels[part], confidence[part] = chunk_rows, decided.labels, decided.confidence
        if keep_probabilities:
            kept[part] = probabilities
        done = part.stop
    report_skipped(images, skipped, reporter)
    rows, labels = rows[:done], labels[:done]
    predictions = Predictions(
        paths=[images.names[row] for row in rows.tolist()],
        labels=[model.labels[index] for index in labels.tolist()],
        confidence=confidence[:done].tolist(),
        classes=model.classes,
        probabilities=kept[:done] if keep_probabilities else None,
        skipped=all_skipped(images, skipped),
    )
    return predictions, rows, labels


@torch.no_grad()
def _probabilities(
    model: Model, images: Images, skipped: dict[int, str], device: str, reporter: Reporter
) -> Iterator[tuple[Tensor, Tensor]]:
    runtime = Runtime.choose(device, "float32", model.preprocessing)
    if runtime.note:
        reporter.say(runtime.note, "yellow")
    home = next(model.parameters()).device
    try:
        for network in model.eval().networks:
            runtime.place(network)
        with reusing_memory(runtime.device.type):
            for chunk in scan(images, model.preprocessing, skipped, reporter):
                logits = [
                    n.classifier(n.neck(runtime.encode(n, chunk.pixels))) for n in model.networks
                ]
                yield chunk.rows, combine(logits).softmax(dim=1).cpu()
    finally:
        model.to(home)

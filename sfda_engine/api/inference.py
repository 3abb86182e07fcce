"""`predict` and `evaluate`: a saved model on any images, in bounded memory."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from sfda_engine.data.classes import match_labels
from sfda_engine.data.decoding import report_skipped, scan
from sfda_engine.data.images import Images
from sfda_engine.data.sources import ImageSource, open_images
from sfda_engine.errors import InputError, some
from sfda_engine.files import PathLike
from sfda_engine.heap import reusing_memory
from sfda_engine.model.network import Model, combine, decide
from sfda_engine.model.runtime import Runtime
from sfda_engine.model.storage import check_output, load_model
from sfda_engine.progress import Reporter
from sfda_engine.results.predictions import Predictions
from sfda_engine.results.scores import accuracy, class_accuracies, mean_class_accuracy
from sfda_engine.results.verdict import chance_warning


@dataclass(frozen=True)
class Evaluation:
    """Percentages, over the `images` that have a label."""

    accuracy: float | None
    mean_class_accuracy: float | None
    per_class: dict[str, float]
    images: int
    skipped: dict[str, str]


def predict(
    model: PathLike | Model,
    images: ImageSource,
    *,
    out: PathLike | None = None,
    probabilities: bool = False,
    overwrite: bool = False,
    data_root: PathLike | None = None,
    device: str = "auto",
    quiet: bool = False,
) -> Predictions:
    """Label images with a run's model, and write them to the CSV file `out` if it is given."""
    if out is not None:
        check_output(Path(out), overwrite)
    listed = open_images(images, data_root)
    loaded = model if isinstance(model, Model) else load_model(model)
    predictions, _, _ = _predict(loaded, listed, probabilities, device, Reporter(quiet))
    if out is not None:
        predictions.save(Path(out))
    return predictions


def evaluate(
    model: PathLike | Model,
    images: ImageSource,
    *,
    data_root: PathLike | None = None,
    device: str = "auto",
    quiet: bool = False,
) -> Evaluation:
    """Score a run's model on labelled images."""
    listed = open_images(images, data_root)
    loaded = model if isinstance(model, Model) else load_model(model)
    truth = match_labels(listed, loaded.classes, loaded.unknown_threshold is not None)
    if truth is None:
        raise InputError(
            f"{listed.origin} has no labels among the model's classes ({some(loaded.classes)}). "
            "Give a folder with a sub-folder a class, or a list of `path label` lines."
        )
    reporter = Reporter(quiet)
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


@reusing_memory()
def _predict(
    model: Model, images: Images, keep_probabilities: bool, device: str, reporter: Reporter
) -> tuple[Predictions, Tensor, Tensor]:
    """The predictions, with their rows in the listing and their label indices."""
    skipped: dict[int, str] = {}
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
        skipped={images.names[row]: reason for row, reason in sorted(skipped.items())},
    )
    return predictions, rows, labels


@torch.no_grad()
def _probabilities(
    model: Model, images: Images, skipped: dict[int, str], device: str, reporter: Reporter
) -> Iterator[tuple[Tensor, Tensor]]:
    runtime = Runtime.choose(device, "float32", model.preprocessing)
    home = next(model.parameters()).device
    try:
        for network in model.eval().networks:
            runtime.place(network)
        for chunk in scan(images, model.preprocessing, skipped, reporter):
            logits = [n.classifier(n.neck(runtime.encode(n, chunk.pixels))) for n in model.networks]
            yield chunk.rows, combine(logits).softmax(dim=1).cpu()
    finally:
        model.to(home)

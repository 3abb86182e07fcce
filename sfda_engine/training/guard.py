"""Watching adaptation, without labels, for a model that is falling apart.

Two things hold in a healthy run, measured against the source model on a sample of the target.
Images that looked alike to it go on sharing a label, and the half that it was surest of keep
theirs. The less the source model made sense of the target, the more may change.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from sfda_engine.functional import (
    class_shares,
    evenness,
    is_narrow,
    nearest_neighbours,
    neighbour_agreement,
    sureness,
)
from sfda_engine.model.network import Outputs

_SAMPLE = 2048
_NEIGHBOURS = 5


@dataclass(frozen=True)
class Health:
    """An `ailment` may pass, but such a model is never kept. A `collapse` ends the run."""

    figures: dict[str, float]
    ailment: str | None = None
    collapse: str | None = None


def reference(source: Outputs) -> dict[str, Tensor]:
    return {
        "logits": source.logits[:_SAMPLE].clone(),
        "neighbours": nearest_neighbours(source.features[:_SAMPLE], _NEIGHBOURS),
    }


def judge(known: dict[str, Tensor], now: Outputs) -> Health:
    if not now.logits.isfinite().all():
        return Health({}, *2 * ["the model's outputs are no longer finite"])
    source, labels = known["logits"], now.logits[:_SAMPLE].argmax(dim=1)
    classes, one_image = source.shape[1], 1 / len(labels)
    was, clash = (_clash(x, known["neighbours"], classes) for x in (source.argmax(dim=1), labels))
    lost = _lost(source, labels)
    figures = {"neighbour_consistency": 1 - clash, "sure_labels_kept": 1 - lost}

    doubt = max(0.0, 0.45 - sureness(source.softmax(dim=1)))
    may_lose = 2.5 * was**2 + 2 * doubt + 3 * one_image
    if clash < 0.7 * was:  # Mending a whole wrong cluster moves sure labels too.
        may_lose = max(may_lose, 0.15)
    scattered = clash > (1.25 + was / 2) * was + 0.01 + 4 * one_image
    if is_narrow(source):  # With one class, agreement is no better than chance, and means nothing.
        scattered, may_lose = False, min(may_lose, 0.3)

    if scattered:
        shares = class_shares(labels, classes)
        ailment = (
            f"{shares.max():.0%} of the images were given one class"
            if shares.max() > 0.9
            else f"similar images' labels split (consistency {1 - was:.2f}, then {1 - clash:.2f})"
        )
        return Health(figures, ailment, ailment if 1 - clash < (1 - was) / 4 else None)
    if lost > may_lose:
        ailment = f"{lost:.0%} of the labels that the source model was surest of changed"
        return Health(figures, ailment, ailment if lost > may_lose + 0.4 else None)
    return Health(figures)


def _clash(labels: Tensor, neighbours: Tensor, classes: int) -> float:
    """How often neighbours differ in label, relative to chance: 1 − Cohen's kappa."""
    by_chance = 1 - float(class_shares(labels, classes).square().sum())
    return (1 - neighbour_agreement(labels, neighbours)) / by_chance if by_chance > 1e-6 else 1.0


def _lost(source: Tensor, labels: Tensor) -> float:
    """The share of the surest half of (n, classes) source logits whose label has changed.

    Where a shift has piled them onto a few classes, they count with that bias removed, too.
    """
    readings = [source, source - source.mean(dim=0)]
    raw, centred = (evenness(class_shares(x.argmax(dim=1), x.shape[1])) for x in readings)
    shares = []
    for logits in readings if raw < 0.9 * centred else readings[:1]:
        top = logits.topk(2, dim=1)
        surest = torch.argsort(top.values[:, 1] - top.values[:, 0])[: len(labels) // 2]
        shares.append(float((labels != top.indices[:, 0])[surest].float().mean()))
    return min(shares)

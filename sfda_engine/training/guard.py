"""Watching adaptation, without labels, for a model that is falling apart.

Two things hold in a healthy run, measured against the source model on a sample of the target.
Images that looked alike to it go on sharing a label, and the half that it was surest of keep
theirs. The less the source model made sense of the target, the more may change. And steps
so large that they shake the weights must show a clear gain to be trusted.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from sfda_engine.functional import (
    class_shares,
    evenness,
    nearest_neighbours,
    neighbour_agreement,
    sureness,
)
from sfda_engine.model.network import Outputs

_SAMPLE = 2048
_NEIGHBOURS = 5
FIGURES = ("neighbour_consistency", "sure_labels_kept", "jolt")
FIRST_STEPS = 5
_MOST_DRIFT = {"nesterov": 0.04, "sgd": 0.04, "adam": 0.6}
"""Over the first steps. The default rates cause under half of this; 100 times those, more."""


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


@torch.no_grad()
def jolt(weights: Sequence[tuple[Tensor, Tensor]], optimizer: str) -> float:
    """How far weights are from where they were, given as such pairs: above 1 is unusually far."""
    moved = sum(float((now - before).square().sum()) for now, before in weights)
    # An adapter's weights are zero where it is the identity.
    size = sum(float(before.square().sum()) or len(before) for _, before in weights)
    return (moved / size) ** 0.5 / _MOST_DRIFT[optimizer] if size else 0.0


def judge(
    known: dict[str, Tensor],
    now: Outputs,
    jolt: float = 0,
    narrow: bool = False,
    taught: bool = False,
) -> Health:
    """Args:
    jolt: The largest that a stage's first steps have caused.
    taught: Whether the run trains on some labelled target images.
    """
    if not now.logits.isfinite().all():
        return Health({}, *2 * ["the model's outputs are no longer finite"])
    source, labels = known["logits"], now.logits[:_SAMPLE].argmax(dim=1)
    classes, one_image = source.shape[1], 1 / len(labels)
    was, clash = (_clash(x, known["neighbours"], classes) for x in (source.argmax(dim=1), labels))
    lost = _lost(source, labels)
    figures = dict(zip(FIGURES, (1 - clash, 1 - lost, jolt), strict=True))

    doubt = max(0.0, 0.45 - sureness(source.softmax(dim=1)))
    may_lose = 2.5 * was**2 + 2 * doubt + 3 * one_image
    mended = clash < 0.7 * was
    if mended or taught:  # Mending a wrong cluster moves sure labels too, as given labels do.
        may_lose = max(may_lose, 0.15)
    scattered = clash > (1.25 + was / 2) * was + 0.01 + 4 * one_image
    if narrow:  # With one class, agreement is no better than chance, and means nothing.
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
    if jolt > 1 and was < 0.2 and not mended:
        return Health(figures, "very large steps shook a sound model, to no clear gain")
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

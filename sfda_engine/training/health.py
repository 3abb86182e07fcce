"""The guard's judgement of a model's labels, against those of the source model.

Adapting may overturn labels that the source model was confident of only as far as it shows a gain:
images that look alike must come to share a label more often, and not because classes merged.
"""

from dataclasses import dataclass

import torch
from pydantic import Field
from torch import Tensor

from sfda_engine.functional import (
    class_shares,
    distinct_neighbours,
    evenness,
    neighbour_consistency,
    sureness,
    vanished_classes,
)
from sfda_engine.hooks.values import Outputs
from sfda_engine.settings import Settings

FIGURES = ("neighbour_consistency", "sure_labels_kept")
_STRAY_IMAGES = 2
"""So few changes prove nothing, however small the target."""
_UNDER_ITS_LABELS = 0.2
"""A few labels overstate a rare class's share, but seldom five times over."""


class GuardSettings(Settings):
    tolerance: float = Field(
        default=0.02,
        ge=0,
        description="The share of confident labels that may change with no gain to show for it. "
        "Healthy runs on a target with no shift stay under this.",
    )
    labeled_tolerance: float = Field(
        default=0.2,
        ge=0,
        description="The same, when the run also trains on true labels, which rightly overrule "
        "the source model.",
    )
    credit: float = Field(
        default=1,
        ge=0,
        description="The share of labels that a unit of consistency pays for, from a source model "
        "that is certain. Mending a cluster moves about as many labels as it reconciles.",
    )
    most_vanished: float = Field(
        default=0.04,
        ge=0,
        description="The share of confident labels whose class may vanish, from a source model "
        "that is consistent. Classes that a target lacks hold less.",
    )
    collapse: float = Field(
        default=0.4,
        gt=0,
        description="The excess at which a run stops at once. Healthy runs pass through smaller "
        "ones, and are judged at their end.",
    )


@dataclass(frozen=True)
class Reference:
    """(m,) distinct rows, the source model's (m, classes) logits and (m, k) neighbours for them."""

    logits: Tensor
    rows: Tensor
    neighbours: Tensor

    @classmethod
    def of(cls, source: Outputs, sample: Tensor, given_prior: Tensor | None = None) -> Reference:
        distinct, neighbours = distinct_neighbours(source.features[sample])
        logits = source.logits[sample[distinct]]
        if given_prior is not None:  # A class that the user has ruled out is no loss.
            logits = torch.where(given_prior > 0, logits, logits.amin(dim=1, keepdim=True))
        return cls(logits, sample[distinct], neighbours)


@dataclass(frozen=True)
class Supervision:
    """Which true labels the adaptation trains on.

    Attributes:
        overruled: The share of the target's labels that the source model gets wrong.
        shares: (classes,) among those labels, less one of each, which may be a stray image. They
            count once labels repeat, so that a class with none is probably rare.
    """

    source: bool = False
    target: bool = False
    overruled: float = 0
    shares: Tensor | None = None

    def given(self, logits: Tensor, labels: Tensor) -> Supervision:
        """From the source model's (m, classes) logits, for images with (m,) labels."""
        counts = labels.bincount(minlength=logits.shape[1])
        wrong = (logits.argmax(dim=1) != labels).sum()
        shares = (counts - 1) / len(labels) if len(labels) >= 2 * counts.count_nonzero() else None
        return Supervision(self.source, True, float(wrong) / (len(labels) + _STRAY_IMAGES), shares)


@dataclass(frozen=True)
class Health:
    """Attributes:
    warning: What is wrong. It may pass, but a run never ends on it.
    collapsed: Whether it is past mending.
    sound: Whether the model is safe to fall back on: it needs no tolerance, and merged nothing.
    """

    figures: dict[str, float]
    warning: str | None = None
    collapsed: bool = False
    sound: bool = False
    finite: bool = True


def judge(
    reference: Reference, logits: Tensor, settings: GuardSettings, supervision: Supervision
) -> Health:
    """`logits` are (n, classes), for the same target as the reference."""
    if not logits.isfinite().all():
        return Health({}, "the model's outputs are no longer finite", True, finite=False)
    source, labels = reference.logits, logits[reference.rows].argmax(dim=1)
    before, classes = source.argmax(dim=1), source.shape[1]
    priors = [class_shares(each, classes) for each in (before, labels)]
    was, now = (neighbour_consistency(each, reference.neighbours) for each in (before, labels))
    # A shift piles labels onto a few classes, so they also count with that bias removed.
    lost = min(_confident_lost(each, labels) for each in (source, source - source.mean(dim=0)))
    figures = dict(zip(FIGURES, (now, 1 - lost), strict=True))

    # The labels of a model that is unconfident, or that contradicts itself, are worth little.
    trust = max(min(sureness(source.softmax(dim=1)), was), 1e-3)
    variety = min(1.0, evenness(priors[1]) / evenness(priors[0]))
    if now > was:
        # Agreement that comes from merging classes is no gain.
        credit = settings.credit * (now - was) * (variety / trust) ** 2
    else:
        # Consistency says little of labels that were nearly all one class, or that truly are.
        mixes = [each for each in (priors[0], supervision.shares) if each is not None]
        credit = (now - was) * (1 - max(float(each.square().sum()) for each in mixes))
    excess = (0 if supervision.source else max(0, lost - supervision.overruled)) - credit
    gone = vanished_classes(before, labels, classes)
    if supervision.shares is not None:  # They may show that a class is rare or absent.
        gone &= priors[1] < _UNDER_ITS_LABELS * supervision.shares
    vanished = float(gone[before[_confident_rows(source)]].float().mean())

    labeled = supervision.source or supervision.target
    tolerance = settings.labeled_tolerance if labeled else settings.tolerance
    stray = _STRAY_IMAGES / len(labels)
    # A class that follows the target's clusters is there, however diffident the model is of it.
    if was * vanished > settings.most_vanished + stray:
        warning = f"{int(gone.sum())} of the {classes} classes vanished from the predictions"
    elif excess <= tolerance + stray:
        return Health(figures, sound=excess <= 0 and not vanished and 1 - variety <= tolerance)
    elif lost > -credit and not supervision.source:
        warning = f"{lost:.0%} of the source model's confident labels changed, to no clear gain"
    else:
        warning = f"similar images' labels split (consistency {was:.2f}, then {now:.2f})"
    return Health(figures, warning, trust * max(excess, vanished) > settings.collapse)


def _confident_rows(logits: Tensor) -> Tensor:
    """The half of (n, classes) logits with the widest margins."""
    top = logits.topk(2, dim=1).values
    return torch.argsort(top[:, 1] - top[:, 0])[: (len(logits) + 1) // 2]


def _confident_lost(logits: Tensor, labels: Tensor) -> float:
    return float((labels != logits.argmax(dim=1))[_confident_rows(logits)].float().mean())

"""Accuracy, in percent. Rows whose truth is negative have no label and are left out."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from sfda_engine.data.classes import NO_LABEL
from sfda_engine.data.image_cache import Domain


@dataclass(frozen=True)
class Scored:
    """A set of images, and the (n,) labels that only ever score it."""

    domain: Domain
    truth: Tensor | None

    @property
    def names(self) -> list[str]:
        return [self.domain.cache.images.names[row] for row in self.domain.rows.tolist()]

    def outcomes(self, predicted: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Some (n,) labels and the `truth`, in the listing's order, so that runs pair up."""
        assert self.truth is not None
        count, rows = len(self.domain.cache.images), self.domain.rows
        return {
            name: labels.new_full((count,), NO_LABEL).index_copy_(0, rows, labels)
            for name, labels in {**predicted, "truth": self.truth}.items()
        }


def accuracy(predicted: Tensor, truth: Tensor | None) -> float | None:
    if truth is None or not (truth >= 0).any():
        return None
    return 100 * (predicted == truth)[truth >= 0].double().mean().item()


def class_accuracies(predicted: Tensor, truth: Tensor) -> dict[int, float]:
    """By class index, for the classes that have images."""
    counts = truth[truth >= 0].bincount()
    hits = truth[predicted == truth].bincount(minlength=len(counts))
    pairs = enumerate(zip(hits.tolist(), counts.tolist(), strict=True))
    return {index: 100 * right / count for index, (right, count) in pairs if count}


def mean_class_accuracy(predicted: Tensor, truth: Tensor | None) -> float | None:
    each = {} if truth is None else class_accuracies(predicted, truth)
    return sum(each.values()) / len(each) if each else None


def paired_change(before: Tensor, after: Tensor, truth: Tensor) -> dict[str, float]:
    """The change in accuracy on the same images, with a 95% interval.

    The interval is Wald's for paired proportions, with one added to each count of images that
    changed sides, which keeps it sound on a few dozen images.
    """
    was, now = (before == truth)[truth >= 0], (after == truth)[truth >= 0]
    count, gained, lost = len(was), int((now & ~was).sum()), int((was & ~now).sum())
    up, down = (gained + 1) / (count + 2), (lost + 1) / (count + 2)
    margin = 1.96 * math.sqrt((up + down - (up - down) ** 2) / (count + 2))
    return {
        "images": count,
        "gained": gained,
        "lost": lost,
        "points": 100 * (gained - lost) / max(count, 1),
        "low": 100 * max(-1.0, up - down - margin),
        "high": 100 * min(1.0, up - down + margin),
    }

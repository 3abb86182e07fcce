"""What the target's own structure says of a model's labels. No true label is used."""

from dataclasses import dataclass

from torch import Tensor

from sfda_engine.functional import (
    graph_embedding,
    nearest_neighbours,
    neighbour_agreement,
    typical_class_size,
)

_SAMPLE = 4096
_FEWEST_IN_A_CLASS = 8
_CLEARER_BY = 1.7
_SETTLED_BELOW = 0.03
_MUDDLED_ABOVE = 0.25


@dataclass(frozen=True)
class Evidence:
    """The share of near neighbours with different labels, `before` and `after` relabelling."""

    before: float
    after: float
    class_size: float

    @classmethod
    def of(cls, features: Tensor, before: Tensor, after: Tensor) -> "Evidence":
        """From (n, width) features in random order, and two (n,) labellings."""
        neighbours = nearest_neighbours(graph_embedding(features[:_SAMPLE]), 5)
        clashes = (1 - neighbour_agreement(x[:_SAMPLE], neighbours) for x in (before, after))
        return cls(next(clashes), next(clashes), typical_class_size(before))

    @property
    def too_few(self) -> bool:
        """With so few images a class, an image's neighbours are mostly of other classes."""
        return self.class_size < _FEWEST_IN_A_CLASS

    @property
    def clearer(self) -> bool:
        """Smoothing always removes some clashes. Mending a shift's errors removes far more."""
        return self.before > _CLEARER_BY * self.after

    @property
    def settled(self) -> bool:
        """The model's own labels already follow the clusters."""
        return self.before < _SETTLED_BELOW

    @property
    def muddled(self) -> bool:
        """The frozen features hardly separate the classes, however they are labelled."""
        return self.after > _MUDDLED_ABOVE

    def __str__(self) -> str:
        return (
            f"relabelling takes the share of similar images with different labels from "
            f"{self.before:.0%} to {self.after:.0%}"
        )

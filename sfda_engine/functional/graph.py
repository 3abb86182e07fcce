"""Spreading labels over a graph of nearest neighbours."""

import torch
from torch import Tensor
from torch.nn import functional as F

from sfda_engine.functional.information import even_shares, scale_to_confidence
from sfda_engine.functional.neighbours import first_duplicates, group_means, nearest_neighbours

_GRAPH_ROWS, _GRAPH_ROWS_PER_CLASS = 8192, 24
"""A graph costs the square of its rows. More than this many add time and little accuracy."""
_ONE_WAY_WEIGHT = 0.25
"""Of an edge that only one end chose: such edges cross between classes far more often."""
_SIMILARITY_POWER = 3
"""An edge weighs its cosine to this power, as in Iscen et al. (2019)."""
_WHITENING_FLOOR = 1e-3
"""Of the largest singular value. It keeps empty directions from being blown up."""


def graph_rows(classes: int) -> int:
    """How many of a set's first rows form its graph."""
    return max(_GRAPH_ROWS, _GRAPH_ROWS_PER_CLASS * classes)


def graph_embedding(features: Tensor, width: int = 256) -> Tensor:
    """(n, any) features as (n, ≤ width) unit vectors whose cosines make a cleaner graph.

    A square root and half-whitened principal components keep a few strong directions, such as
    the background's, from deciding every neighbour. The rows must be in random order.
    """

    def rooted(block: Tensor) -> Tensor:
        return F.normalize(block.sign() * block.abs().sqrt(), dim=1)

    sample = rooted(features[:_GRAPH_ROWS])
    mean = sample.mean(dim=0)
    _, scales, axes = torch.svd_lowrank(sample - mean, min(2 * width, *sample.shape), niter=3)
    axes = (axes * (scales + _WHITENING_FLOOR * scales[0] + 1e-12).rsqrt())[:, :width]
    return torch.cat([F.normalize((rooted(b) - mean) @ axes) for b in features.split(_GRAPH_ROWS)])


def distinct_neighbours(features: Tensor, count: int = 5) -> tuple[Tensor, Tensor]:
    """(m,) rows of (n, width) features, one for each group of near-duplicates, and the (m, count)
    nearest of each, as positions among those. A copy's neighbours would be its own copies."""
    units = graph_embedding(features[:_GRAPH_ROWS])
    rows = first_duplicates(units).unique()
    return rows, nearest_neighbours(units[rows], count)


def merged_duplicates(units: Tensor) -> tuple[Tensor, Tensor]:
    """(m, width) nodes, one for each group of near-duplicates among the (n, width) rows of
    `graph_embedding`, and the (n,) node of each row."""
    groups = first_duplicates(units).unique(return_inverse=True)[1]
    return F.normalize(group_means(units, groups), dim=1), groups


def rebalanced(
    probabilities: Tensor, prior: Tensor, strength: float, iterations: int = 15
) -> Tensor:
    """(n, classes) rescaled class by class towards a (classes,) prior: not at all at a strength
    of 0, and all the way at 1. These are Sinkhorn's iterations with a soft constraint."""
    scales = torch.ones_like(prior)
    for _ in range(iterations):
        shares = scales * ((probabilities @ scales + 1e-30).reciprocal() @ probabilities)
        scales = (scales * prior / (shares / len(probabilities) + 1e-9)) ** strength
    return F.normalize(probabilities * scales, p=1, dim=1, eps=1e-30)


def typical_class_size(labels: Tensor) -> float:
    """How many of (n,) labels share a row's class, on average over rows."""
    return float(labels.bincount().square().sum()) / len(labels)


def softened(logits: Tensor, confidence: float = 0.5) -> Tensor:
    """(n, classes) probabilities, at most this confident on a scale from chance (0) to 1."""
    scale = scale_to_confidence(logits[:_GRAPH_ROWS], confidence)
    return (min(scale, 1) * logits).softmax(dim=1)


def propagated(
    units: Tensor,
    probabilities: Tensor,
    prior: Tensor | None = None,
    neighbours: int = 10,
    *,
    strength: float = 0.2,
    model_weight: float = 0.5,
    rounds: int = 5,
    alpha: float = 0.92,
    steps: int = 15,
) -> Tensor:
    """(n, classes) probabilities, made smooth over the graph of (n, width) unit vectors.

    Each round diffuses the labels (Zhou et al., 2004), squares them, mixes the model's own back
    in, and rebalances them. Time grows with n², so see `graph_rows`.

    Args:
        prior: The (classes,) distribution to pull towards; even by default.
        neighbours: The most for a row. Where classes are small, half a class.
        strength: Of that pull. Under a weak one, a class with no cluster of its own fades.
        model_weight: The exponent of the model's probabilities in each round.
        rounds: More of them let large classes swallow small ones.
        alpha: The share of a row's label that each of the diffusion's `steps` takes from others.
    """
    if len(units) == 1:
        return probabilities
    if prior is None:
        prior = even_shares(probabilities.shape[1], units.device).to(probabilities.dtype)
    # An overconfident model would outvote the graph.
    start = softened(probabilities.clamp_min(1e-30).log())
    graph = Graph.for_classes(units, start, neighbours)
    from_model = model_weight * start.clamp_min(1e-30).log()
    labels = rebalanced(start, prior, strength)
    for _ in range(rounds):
        from_graph = 2 * graph.votes(labels, alpha, steps)
        labels = rebalanced((from_graph + from_model).softmax(dim=1), prior, strength)
    return labels


class Graph:
    """Symmetric, normalised by degree, and with mutual neighbours tied the most strongly."""

    @classmethod
    def for_classes(cls, units: Tensor, probabilities: Tensor, most_neighbours: int) -> Graph:
        half_a_class = round(typical_class_size(probabilities.argmax(dim=1)) / 2)
        return cls(units, min(most_neighbours, max(2, half_a_class)))

    def __init__(self, units: Tensor, neighbours: int) -> None:
        nearest = nearest_neighbours(units, neighbours)
        rows = torch.arange(len(units), device=units.device)[:, None].expand_as(nearest)
        mutual = (nearest[nearest] == rows[:, :, None]).any(dim=2)
        cosines = (units[nearest] @ units[:, :, None])[:, :, 0]
        weights = cosines.clamp_min(1e-3) ** _SIMILARITY_POWER
        # Every edge is listed from both ends, so a mutual one is there twice.
        weights = (weights * torch.where(mutual, 0.5, _ONE_WAY_WEIGHT)).flatten().repeat(2)
        starts, order = torch.cat([rows, nearest]).flatten().sort(stable=True)
        self._ends, self._weights = torch.cat([nearest, rows]).flatten()[order], weights[order]
        self._offsets = torch.searchsorted(starts, rows[:, 0].contiguous())
        scales = self.spread(units.new_ones(len(units), 1))[:, 0].rsqrt()
        self._weights = self._weights * scales[starts] * scales[self._ends]

    def spread(self, values: Tensor) -> Tensor:
        return F.embedding_bag(
            self._ends, values, self._offsets, mode="sum", per_sample_weights=self._weights
        )

    def diffused(self, values: Tensor, alpha: float, steps: int) -> Tensor:
        diffused = values
        for _ in range(steps):
            diffused = self.spread(diffused).lerp_(values, 1 - alpha)
        return diffused

    def votes(self, labels: Tensor, alpha: float, steps: int) -> Tensor:
        """The logarithms of (n, classes) labels, once diffused."""
        return F.normalize(self.diffused(labels, alpha, steps), p=1, dim=1).clamp_min(1e-6).log()

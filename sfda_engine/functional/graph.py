"""Spreading labels over a graph of nearest neighbours."""

import torch
from torch import Tensor
from torch.nn import functional as F

from sfda_engine.functional.information import class_shares, even_shares, evenness, sureness
from sfda_engine.functional.neighbours import nearest_neighbours, nearest_rows

_GRAPH_ROWS, _GRAPH_ROWS_PER_CLASS = 8192, 24
_ONE_WAY_WEIGHT = 0.25
_SOURCE_WEIGHT = 0.3
_GENTLE, _FIRM = 0.3, 0.7
_EVEN_ENOUGH = 0.89
_SUREST = 0.4


def graph_rows(classes: int) -> int:
    """How many of a set's first rows form its graph."""
    return max(_GRAPH_ROWS, _GRAPH_ROWS_PER_CLASS * classes)


def graph_embedding(features: Tensor, width: int = 128) -> Tensor:
    """(n, any) features as (n, ≤ width) unit vectors whose cosines make a cleaner graph.

    A square root and half-whitened principal components keep a few strong directions, such as
    the background's, from deciding every neighbour. The rows must be in random order.
    """

    def rooted(block: Tensor) -> Tensor:
        return F.normalize(block.sign() * block.abs().sqrt(), dim=1)

    sample = rooted(features[:_GRAPH_ROWS])
    mean = sample.mean(dim=0)
    _, scales, axes = torch.svd_lowrank(sample - mean, min(2 * width, *sample.shape), niter=3)
    axes = (axes * (scales + 1e-3 * scales[0] + 1e-12).rsqrt())[:, :width]
    return torch.cat([F.normalize((rooted(b) - mean) @ axes) for b in features.split(_GRAPH_ROWS)])


def rebalanced(probabilities: Tensor, prior: Tensor, strength: float) -> Tensor:
    """(n, classes) rescaled class by class towards (classes,) shares: not at all at a strength
    of 0, and all the way at 1. These are Sinkhorn's iterations with a soft constraint."""
    scales = torch.ones_like(prior)
    for _ in range(15):
        shares = scales * ((probabilities @ scales + 1e-30).reciprocal() @ probabilities)
        scales = (scales * prior / (shares / len(probabilities) + 1e-9)) ** strength
    return F.normalize(probabilities * scales, p=1, dim=1, eps=1e-30)


def typical_class_size(labels: Tensor) -> float:
    """How many of (n,) labels share a row's class, on average over rows."""
    return float(labels.bincount().square().sum()) / len(labels)


def propagated(
    units: Tensor, probabilities: Tensor, prior: Tensor | None = None, neighbours: int = 10
) -> Tensor:
    """(n, classes) probabilities, made smooth over the graph of (n, width) unit vectors.

    With known (classes,) shares as `prior`, labels are pulled firmly towards them. Without, the
    pull towards even shares is gentle, so that a class with no cluster fades. A second pass
    then pulls gently towards the shares found, or firmly towards even ones if they nearly are.

    The rows must be in random order: in a large set only the first form the graph, and the
    others follow their nearest among those, so that time grows in step with n.
    """
    classes, probabilities = probabilities.shape[1], _softened(probabilities)
    count = graph_rows(classes)
    start = probabilities[:count]
    neighbours = min(neighbours, max(2, round(typical_class_size(start.argmax(dim=1)) / 2)))
    graph = _Graph(units[:count], neighbours)
    even = even_shares(classes, start.device).to(start.dtype)
    if prior is None:
        smooth = _settle(graph, start, even, _GENTLE, reach=neighbours, rounds=10)
        if evenness(class_shares(smooth.argmax(dim=1), classes)) >= _EVEN_ENOUGH:
            prior = even
        else:
            shares = F.normalize(smooth.mean(dim=0) + 1e-3, p=1, dim=0)
            smooth = _settle(graph, start, shares, _GENTLE, reach=neighbours, rounds=10)
    if prior is not None:
        smooth = _settle(graph, start, prior, _FIRM, reach=2 * neighbours, rounds=5)
    if len(units) <= count:
        return smooth
    nearest = nearest_rows(units[count:], units[:count], neighbours)
    rest = _fused(F.embedding_bag(nearest, smooth), probabilities[count:])
    return torch.cat([smooth, rest])


def _softened(probabilities: Tensor) -> Tensor:
    """An overconfident model would outvote the graph, so its temperature is raised."""
    logits, temperature = probabilities.clamp_min(1e-30).log(), 1.0
    while sureness((logits[:_GRAPH_ROWS] / temperature).softmax(dim=1)) > _SUREST:
        temperature *= 1.2
    return (logits / temperature).softmax(dim=1)


class _Graph:
    """Symmetric, normalised by degree, and with mutual neighbours tied the most strongly."""

    def __init__(self, units: Tensor, neighbours: int) -> None:
        nearest = nearest_neighbours(units, neighbours)
        rows = torch.arange(len(units), device=units.device)[:, None].expand_as(nearest)
        mutual = (nearest[nearest] == rows[:, :, None]).any(dim=2)
        weights = (units[nearest] @ units[:, :, None])[:, :, 0].clamp_min(1e-3) ** 3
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


def _settle(
    graph: _Graph, start: Tensor, prior: Tensor, strength: float, reach: int, rounds: int
) -> Tensor:
    """Each round diffuses the labels about `reach` edges far, then sharpens and rebalances."""
    labels = rebalanced(start, prior, strength)
    for _ in range(rounds):
        diffused = labels
        for _ in range(20):
            diffused = graph.spread(diffused).lerp_(labels, 1 / max(reach, 2))
        labels = rebalanced(_fused(diffused, start), prior, strength)
    return labels


def _fused(from_graph: Tensor, from_model: Tensor) -> Tensor:
    evidence = 2 * F.normalize(from_graph, p=1, dim=1).clamp_min(1e-6).log()
    return (evidence + _SOURCE_WEIGHT * from_model.clamp_min(1e-30).log()).softmax(dim=1)

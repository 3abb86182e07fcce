"""Entropy, and what is built on it."""

import math

import torch
from torch import Tensor

_RAREST = 0.01
"""No class is taken to be rarer than this, relative to an even share: priors can be wrong."""


def entropy(probabilities: Tensor, epsilon: float = 1e-5) -> Tensor:
    """−Σ p ln(p + ε) over the last axis: (..., classes) to (...)."""
    return -(probabilities * (probabilities + epsilon).log()).sum(dim=-1)


def diversity_loss(probabilities: Tensor, prior: Tensor | None = None) -> Tensor:
    """Lowest when the mean of (batch, classes) matches (classes,) shares, even ones by default.

    It is minus the entropy of that mean, plus a term that is 0 for even shares.
    """
    mean = probabilities.mean(dim=0)
    if prior is None:
        return -entropy(mean)
    return -entropy(mean) - mean @ (len(prior) * prior).clamp_min(_RAREST).log()


def information_maximization(probabilities: Tensor, prior: Tensor | None = None) -> Tensor:
    """A scalar that is low when (batch, classes) are each confident and together varied."""
    return entropy(probabilities).mean() + diversity_loss(probabilities, prior)


def class_shares(labels: Tensor, classes: int) -> Tensor:
    """(classes,) the share of (n,) labels that each class has."""
    return labels.bincount(minlength=classes) / len(labels)


def even_shares(classes: int, device: torch.device | None = None) -> Tensor:
    """(classes,) equal shares."""
    return torch.full((classes,), 1 / classes, device=device)


def evenness(shares: Tensor) -> float:
    """The effective number of classes in (classes,) shares, over their number: 1 if even."""
    return float(torch.special.entr(shares).sum().exp()) / len(shares)


def sureness(probabilities: Tensor) -> float:
    """The mean confidence of (n, classes), scaled so that chance is 0 and certainty 1."""
    chance = 1 / probabilities.shape[1]
    return (float(probabilities.amax(dim=1).mean()) - chance) / (1 - chance)


def weighted_mean(values: Tensor, weights: Tensor) -> Tensor:
    """The mean of (n,) values under (n,) weights; 0 if every weight is 0."""
    return (values * weights).sum() / weights.sum().clamp_min(1e-8)


def unknown_threshold(probabilities: Tensor) -> float:
    """The entropy above which a row of (n, classes) belongs to no known class.

    It parts the two clusters of a 2-means on the entropies. In one dimension the best split is
    found exactly, by trying each cut of the sorted values. Equal entropies are all known.
    """
    values = entropy(probabilities).double().sort().values
    if values[-1] - values[0] < 1e-6:
        return math.log(probabilities.shape[1]) + 1
    below = torch.arange(1, len(values), device=values.device)
    above = len(values) - below
    sums = values.cumsum(dim=0)[:-1]
    low, high = sums / below, (values.sum() - sums) / above
    cut = (below * above * (high - low) ** 2).argmax()
    return float(low[cut] + high[cut]) / 2

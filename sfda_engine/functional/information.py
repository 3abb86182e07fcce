"""Entropy, and what is built on it."""

import math

import torch
from torch import Tensor


def entropy(probabilities: Tensor, epsilon: float = 1e-5) -> Tensor:
    """−Σ p ln(p + ε) over the last axis: (..., classes) to (...)."""
    return -(probabilities * (probabilities + epsilon).log()).sum(dim=-1)


def diversity_loss(probabilities: Tensor) -> Tensor:
    """Minus the entropy of the mean of (batch, classes): lowest when the classes are even."""
    return -entropy(probabilities.mean(dim=0))


def information_maximization(probabilities: Tensor) -> Tensor:
    """A scalar that is low when (batch, classes) are each confident and together varied."""
    return entropy(probabilities).mean() + diversity_loss(probabilities)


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

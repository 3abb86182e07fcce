"""Entropy, and what is built on it."""

import math

import torch
from torch import Tensor

_RAREST = 0.01
"""No class is taken to be rarer than this, relative to an even share: priors can be wrong."""
_LOG_TEMPERATURE_RANGE, _BISECTIONS = 7.0, 18
"""A temperature is found between a thousandth and a thousand, to four digits."""
_MODERATE = 0.6
"""A confidence with room both to rise and to fall."""
_FEWEST_TO_MISS = 5
"""Fewer labels than this can all be stray errors."""
_VANISHED_AT = 0.2
"""Mending errors seldom takes four fifths of a class that is really there."""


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


def vanished_classes(before: Tensor, after: Tensor, classes: int) -> Tensor:
    """(classes,) whether a class had a fair number of (n,) labels, and now has next to none.

    What a class had counts up to an even share, so that undoing a pile-up is not vanishing.
    """
    had, has = (labels.bincount(minlength=classes)[:classes] for labels in (before, after))
    had = had.clamp_max(math.ceil(len(before) / classes))
    return (had >= _FEWEST_TO_MISS) & (has <= _VANISHED_AT * had)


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


def inverse_temperature(logits: Tensor, confidence: float) -> float:
    """The factor on (n, classes) logits that makes their mean top probability `confidence`."""
    low, high = -_LOG_TEMPERATURE_RANGE, _LOG_TEMPERATURE_RANGE
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        reached = float((math.exp(middle) * logits).softmax(dim=1).amax(dim=1).mean())
        low, high = (low, middle) if reached > confidence else (middle, high)
    return math.exp((low + high) / 2)


def scale_to_confidence(logits: Tensor, wanted: float) -> float:
    """As `inverse_temperature`, for a `sureness` of `wanted`."""
    chance = 1 / logits.shape[1]
    return inverse_temperature(logits, chance + wanted * (1 - chance))


def information_before_and_after(before: Tensor, after: Tensor) -> tuple[float, float]:
    """The mutual information of images and predictions, from 0 to 1, in two (n, classes) logits.

    Both are read at the temperature that makes the first moderately confident, so that a
    saturated model and a timid one compare alike.
    """
    scale, most = scale_to_confidence(before, _MODERATE), math.log(before.shape[1])
    was, now = (information_maximization((scale * x).softmax(dim=1)) for x in (before, after))
    return -float(was) / most, -float(now) / most


def ramp(value: float, low: float, high: float) -> float:
    """0 up to `low`, 1 from `high`, and linear between."""
    return min(1.0, max(0.0, (value - low) / (high - low)))


def weighted_mean(values: Tensor, weights: Tensor) -> Tensor:
    """The mean of (n,) values under (n,) weights; 0 if every weight is 0."""
    return (values * weights).sum() / weights.sum().clamp_min(1e-8)


def unknown_threshold(probabilities: Tensor) -> float:
    """The entropy above which a row of (n, classes) belongs to no known class.

    It parts the two clusters of a 2-means on the entropies. In one dimension the best split is
    found exactly, by trying each cut of the sorted values. Equal entropies are all known.
    """
    values = entropy(probabilities).cpu().double().sort().values
    if values[-1] - values[0] < 1e-6:
        return math.log(probabilities.shape[1]) + 1
    below = torch.arange(1, len(values))
    above = len(values) - below
    sums = values.cumsum(dim=0)[:-1]
    low, high = sums / below, (values.sum() - sums) / above
    cut = (below * above * (high - low) ** 2).argmax()
    return float(low[cut] + high[cut]) / 2

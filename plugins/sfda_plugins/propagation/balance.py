"""Whether a target's classes are even, or its model only biased, judged without labels."""

from torch import Tensor

from sfda_engine.functional import centred_evenness, class_shares, evenness

_AFTER_A_GENTLE_PASS = 0.28, 0.62
"""Evenness, from no evidence to full: few classes end near the first, even ones past the other."""
_ONCE_CENTRED = 0.8, 0.92
"""The same for centred logits. An even target reaches the second in spite of sampling noise."""


def balance_evidence(gentle: Tensor, logits: Tensor) -> float:
    """From 0 to 1, how clearly a target's classes are even.

    Its clusters must keep the (n,) `gentle` labels fairly even with almost no pull, and its
    (n, classes) logits must fall evenly once centred.
    """
    classes = logits.shape[1]
    clusters = _ramp(evenness(class_shares(gentle, classes)), *_AFTER_A_GENTLE_PASS)
    return clusters * _ramp(centred_evenness(logits), *_ONCE_CENTRED) * most_evidence(classes)


def most_evidence(classes: int) -> float:
    """Centring uses up one degree of freedom, so two classes give none."""
    return (classes - 2) / (classes - 1)


def _ramp(value: float, low: float, high: float) -> float:
    return min(1.0, max(0.0, (value - low) / (high - low)))

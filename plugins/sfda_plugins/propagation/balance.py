"""Whether a target's classes are even, or its model only biased, judged without labels."""

from torch import Tensor

from sfda_engine.functional import centred_evenness, class_shares, evenness, ramp

_AFTER_A_GENTLE_PASS = 0.28, 0.62
"""Evenness, from no evidence to full: few classes end near the first, even ones past the other."""
_ONCE_CENTRED = 0.8, 0.92
"""The same for centred logits. An even target reaches the second in spite of sampling noise."""


def evidence_from_logits(logits: Tensor) -> float:
    """From 0 to 1, how evenly (n, classes) logits fall once their mean is taken away."""
    return ramp(centred_evenness(logits), *_ONCE_CENTRED) * most_evidence(logits.shape[1])


def evidence_from_clusters(gentle: Tensor, classes: int) -> float:
    """From 0 to 1, how even the graph kept (n,) labels with almost no pull."""
    return ramp(evenness(class_shares(gentle, classes)), *_AFTER_A_GENTLE_PASS)


def most_evidence(classes: int) -> float:
    """Centring uses up one degree of freedom, so two classes give none."""
    return (classes - 2) / (classes - 1)

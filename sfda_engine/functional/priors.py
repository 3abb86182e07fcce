"""How common each class is in a target, judged from a model's outputs alone."""

import torch
from torch import Tensor

from sfda_engine.functional.graph import graph_embedding, graph_rows, propagated
from sfda_engine.functional.information import class_shares, even_shares, evenness, sureness

_NARROW_BELOW = 0.45
"""Of its confidence, what a single class's predictions keep once their mean is taken away."""
_CONFIDENT_FROM = 0.3
"""A model less confident than this is not taken to have seen a single class."""
_UNIFORM_FROM = 0.78
"""Published methods do best with an even prior until the predictions are less even than this."""


def centred_evenness(logits: Tensor) -> float:
    """How evenly (n, classes) logits fall once their mean, which a shift biases, is taken away."""
    return evenness(class_shares((logits - logits.mean(dim=0)).argmax(dim=1), logits.shape[1]))


def is_narrow(logits: Tensor) -> bool:
    """Whether (n, classes) logits come from what is nearly a single class.

    Both such a target and a strong shift pile predictions onto one class. Taking away the mean
    logit tells them apart: under a shift the images still differ by class, and stay sure.
    """
    raw, centred = (sureness(x.softmax(dim=1)) for x in (logits, logits - logits.mean(dim=0)))
    return raw >= _CONFIDENT_FROM and centred < _NARROW_BELOW * raw


def estimated_prior(features: Tensor, logits: Tensor) -> Tensor:
    """(classes,) shares: uniform, unless (n, width) features and (n, classes) logits show that
    classes are missing or rare. The rows must be in random order."""
    classes = logits.shape[1]
    if is_narrow(logits):
        return class_shares(logits.argmax(dim=1), classes)
    if centred_evenness(logits) >= _UNIFORM_FROM:
        return even_shares(classes, logits.device)
    features, logits = (each[: graph_rows(classes)] for each in (features, logits))
    smooth = propagated(graph_embedding(features), logits.softmax(dim=1))
    # The graph clears away absent classes, but can swallow a rare one that the model still sees.
    return class_shares(torch.cat([smooth.argmax(dim=1), logits.argmax(dim=1)]), classes)

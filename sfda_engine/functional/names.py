"""How far a guide's reading of the class names can be trusted, judged without labels."""

import torch
from torch import Tensor
from torch.nn import functional as F

from sfda_engine.functional.information import ramp

_MATCHED = 0.55, 0.8
"""From no trust to full: the names' agreement with the model, as a share of that of the best way
to pair names with classes. Codes and shuffled names stay near 0, and true ones near 1."""
_CORRELATED = 0.1, 0.2
"""The same for the mean correlation itself, which is near 0 where the guide is blind."""
_CLEARLY_BETTER = 0.25
"""By how much a class must correlate better with another's name, for its own to be wrong."""
_POOR_MATCH = 0.05
"""The share of images whose best name fits worst. A class with no usable name scores like those."""
_UNUSED = 0.1
"""A name that wins less than this part of its class's share means nothing to the guide."""


def trust_in_names(scores: Tensor, logits: Tensor) -> tuple[float, Tensor]:
    """From a guide's and a model's (n, classes) logits: a trust from 0 to 1, and (classes,) which
    names are of use. Even a poor model leans the right way on average, so the two must agree class
    by class, and better than they would with the names in any other order."""
    from scipy.optimize import linear_sum_assignment

    correlations = (_standardised(logits).T @ _standardised(scores)).cpu()
    own = correlations.diagonal()
    best = correlations[linear_sum_assignment(correlations, maximize=True)]
    matched = float(own.sum() / best.sum().clamp_min(1e-6))
    trust = ramp(matched, *_MATCHED) * ramp(float(own.mean()), *_CORRELATED)

    classes = logits.shape[1]
    won, expected = (x.argmax(dim=1).bincount(minlength=classes).cpu() for x in (scores, logits))
    used = won >= _UNUSED * expected.clamp_max(len(logits) // classes)
    return trust, (used & (best - own < _CLEARLY_BETTER)).to(scores.device)


def name_evidence(scores: Tensor, trust: float, usable: Tensor) -> Tensor:
    """(n, classes) to add to a model's log-probabilities, from what `trust_in_names` found."""
    poor = scores.amax(dim=1).kthvalue(max(1, int(_POOR_MATCH * len(scores)))).values
    return trust * torch.where(usable, scores, poor).log_softmax(dim=1)


def _standardised(logits: Tensor) -> Tensor:
    """Columns of unit length, with neither an image's mean nor a class's."""
    logits = logits - logits.mean(dim=1, keepdim=True)
    return F.normalize(logits - logits.mean(dim=0), dim=0)

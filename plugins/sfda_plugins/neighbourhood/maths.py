import torch
from torch import Tensor


def attraction(probabilities: Tensor, scores: Tensor, weights: Tensor | float = 1.0) -> Tensor:
    """Minus the batch mean of Σ_j w_j p·S_j, for (n, classes) p and (n, k, classes) scores."""
    return -((scores @ probabilities[:, :, None])[:, :, 0] * weights).sum(dim=1).mean()


def reciprocal_weights(rows: Tensor, expanded: Tensor, weak: float) -> Tensor:
    """(n, k): 1 where one of (n,) rows is among its neighbour's own (n, k, m), or else `weak`."""
    return torch.where((expanded == rows[:, None, None]).any(dim=2), 1.0, weak)


def dispersion(probabilities: Tensor, prior: Tensor) -> Tensor:
    """The batch mean of Σ_{m≠i} p_i·p_m, for (n, classes).

    Each class counts in inverse to its share in (classes,) `prior`, which makes those shares the
    minimum. Even shares give the plain sum.
    """
    others = probabilities.sum(dim=0) - probabilities
    return (probabilities * others / (len(prior) * prior).clamp_min(0.25)).sum(dim=1).mean()

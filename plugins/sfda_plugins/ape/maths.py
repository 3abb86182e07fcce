import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from sfda_engine.functional import entropy

_BANDWIDTHS = (1, 2, 5, 10)


def attraction_loss(first: Tensor, second: Tensor) -> Tensor:
    """The biased squared MMD between (n, width) and (m, width), under four Gaussian kernels."""

    def kernel_mean(a: Tensor, b: Tensor) -> Tensor:
        squared = a.square().sum(1)[:, None] + b.square().sum(1) - 2 * a @ b.T
        return torch.stack(
            [(-squared / (2 * width**2)).exp().mean() for width in _BANDWIDTHS]
        ).sum()

    return kernel_mean(first, first) + kernel_mean(second, second) - 2 * kernel_mean(first, second)


def exploration_loss(logits: Tensor, threshold: float) -> tuple[Tensor, Tensor]:
    """The confident rows' cross-entropy against their own labels, and their (n,) mask."""
    confident = entropy(logits.detach().softmax(dim=1)) < threshold
    losses = F.cross_entropy(logits, logits.argmax(dim=1), reduction="none")
    return (losses * confident).sum() / (confident.sum() + 1e-5), confident


def scaled_radius(radius: float, shape: tuple[int, ...]) -> float:
    """The length that moves each value of `shape` as far as `radius` does at 3 × 224 × 224."""
    return radius * math.sqrt(math.prod(shape) / (3 * 224 * 224))


def perturbation(
    classify: Callable[[Tensor], Tensor], inputs: Tensor, probe_radius: float, radius: float
) -> Tensor:
    """For each of (n, ...) inputs, a constant step of length `radius` towards higher entropy."""

    def at_length(values: Tensor, length: float) -> Tensor:
        norms = torch.linalg.vector_norm(values, dim=tuple(range(1, values.ndim)), keepdim=True)
        return length * values / (norms + 1e-8)

    probe = (inputs + at_length(torch.randn_like(inputs), probe_radius)).requires_grad_()
    uncertainty = entropy(classify(probe).softmax(dim=1), epsilon=1e-4).mean()
    return at_length(torch.autograd.grad(uncertainty, probe)[0], radius)


def divergence(clean: Tensor, perturbed: Tensor) -> Tensor:
    """The mean over rows of KL(softmax(clean) ‖ softmax(perturbed)), both (n, width)."""
    return F.kl_div(
        perturbed.log_softmax(dim=1),
        clean.log_softmax(dim=1),
        reduction="batchmean",
        log_target=True,
    )

"""Weight updates."""

from torch import Tensor
from torch.optim.sgd import sgd


def sgd_step(
    weights: list[Tensor],
    gradients: list[Tensor],
    velocities: list[Tensor],
    *,
    rate: float,
    momentum: float,
    weight_decay: float,
    nesterov: bool = True,
) -> None:
    """One fused SGD step, in place. A weight, its gradient and its velocity share a layout."""
    sgd(
        weights,
        gradients,
        list(velocities),
        fused=True,
        lr=rate,
        momentum=momentum,
        weight_decay=weight_decay,
        nesterov=nesterov and momentum > 0,
        dampening=0.0,
        maximize=False,
    )

import math
from functools import partial

import numpy as np
import torch
from torch import Tensor

from sfda_engine.functional import nearest_neighbours, sgd_step


def invariant_share(progress: float, passive_share: float) -> float:
    """τ, which climbs from 1 − d to almost 1 as `progress` goes from 0 to 1."""
    return 1 - passive_share * (1 - math.tanh(5 * progress))


def score(source: Tensor, weight: Tensor, out: Tensor) -> Tensor:
    """High where a weight and the source's are both large, and agree in sign."""
    return torch.add(source, weight, out=out).abs_()


def threshold(scores: Tensor, share: float) -> Tensor:
    """The k-th largest of (m,) scores, for k = max(1, ⌊share·m⌋). It is exact."""
    below = len(scores) - max(1, math.floor(share * len(scores)))
    if scores.device.type != "cpu":
        return scores.sort().values[below]
    # numpy's selection is over ten times faster than torch.kthvalue.
    return torch.tensor(np.partition(scores.numpy(), below)[below])


def corrected_labels(features: Tensor, labels: Tensor, neighbours: int) -> Tensor:
    """Each of (n,) labels after a vote among its row's nearest (n, width) features.

    A label stays if no other has more votes. Among tied winners, the nearest neighbour's wins.
    """
    if neighbours == 0 or len(labels) < 2:
        return labels
    votes = labels[nearest_neighbours(features, neighbours)]
    support = (votes[:, :, None] == votes[:, None, :]).sum(dim=2)
    most, nearest_winner = support.max(dim=1)
    own = (votes == labels[:, None]).sum(dim=1)
    return torch.where(own == most, labels, votes.gather(1, nearest_winner[:, None])[:, 0])


def update(
    weights: list[Tensor],
    gradients: list[Tensor],
    velocities: list[Tensor],
    masks: list[Tensor | bool],
    *,
    rate: float,
    momentum: float,
    weight_decay: float,
    nesterov: bool = True,
) -> None:
    """In place: SGD on active entries; the rest shrink by ηλ and lose their momentum."""
    step = partial(
        sgd_step, rate=rate, momentum=momentum, weight_decay=weight_decay, nesterov=nesterov
    )
    whole = [index for index, mask in enumerate(masks) if mask is True]
    step(*([tensors[index] for index in whole] for tensors in (weights, gradients, velocities)))
    # One tensor at a time, so that each stays in the cache through its several passes.
    for weight, gradient, velocity, mask in zip(weights, gradients, velocities, masks, strict=True):
        if mask is not True:
            shrunk = torch.add(weight, weight.sign(), alpha=-rate * weight_decay)
            step([weight], [gradient], [velocity])
            kept = torch.as_tensor(mask, device=weight.device).view(torch.uint8).to(weight.dtype)
            # With weights of 0 and 1 this picks exactly, and on a CPU is far faster than `where`.
            torch.lerp(shrunk, weight, kept, out=weight)
            velocity.mul_(kept)

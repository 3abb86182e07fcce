import torch
from torch import Tensor
from torch.distributions import Beta

_GRIDS = (2, 4, 8)
"""Patches a side: SPM's 112, 56 and 28 px, at 224."""
_OWN_SHARE = 8.0, 2.0
"""The first parameter of a blend's Beta distribution, from the first step to the last."""
_OTHER_SHARE = 2.0


def contrastive_loss(
    queries: Tensor, keys: Tensor, others: Tensor, alike: Tensor, temperature: float
) -> Tensor:
    """InfoNCE of (n, width) unit queries and keys, against (m, width) `others`.

    Pairs that are (n, m) `alike` share a pseudo-label, and are not pushed apart.
    """
    own = (queries * keys).sum(dim=1, keepdim=True)
    logits = torch.cat([own, (queries @ others.T).masked_fill(alike, -torch.inf)], dim=1)
    return -(logits / temperature).log_softmax(dim=1)[:, 0].mean()


def confidence_weights(votes: Tensor) -> Tensor:
    """(n,) from (n, classes): confidence × margin × exp(margin over the batch's widest)."""
    first, second = votes.topk(2, dim=1).values.unbind(dim=1)
    margin = first - second
    return first * margin * (margin / margin.max().clamp_min(1e-12)).exp()


def patch_mixed(images: Tensor, share: float, progress: float) -> Tensor:
    """(n, channels, height, width), with each patch of a `share` of the images blended with another
    of the same image. The other's part grows with `progress`. A grid's remainder stays as it is."""
    count, channels, height, width = images.shape
    side = min(_GRIDS[int(torch.randint(len(_GRIDS), ()))], height, width)
    tall, wide = height // side, width // side
    gridded = images[:, :, : side * tall, : side * wide]
    patches = gridded.reshape(count, channels, side, tall, side, wide).permute(0, 2, 4, 1, 3, 5)
    patches = patches.flatten(1, 2)

    own = _OWN_SHARE[0] + progress * (_OWN_SHARE[1] - _OWN_SHARE[0])
    other = Beta(_OTHER_SHARE, own).sample((count, side**2)) * (torch.rand(count, 1) < share)
    order = torch.rand(count, side**2).argsort(dim=1) + side**2 * torch.arange(count)[:, None]
    other, order = (each.to(images.device, non_blocking=True) for each in (other, order))
    blended = patches.lerp(patches.flatten(0, 1)[order], other[:, :, None, None, None])

    mixed = images.clone()
    regridded = blended.unflatten(1, (side, side)).permute(0, 3, 1, 4, 2, 5)
    mixed[:, :, : side * tall, : side * wide] = regridded.reshape(gridded.shape)
    return mixed

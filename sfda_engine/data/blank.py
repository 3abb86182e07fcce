"""Frames that show nothing, as from a covered lens or a failed exposure."""

import torch
from torch import Tensor
from torch.nn import functional as F

_THUMBNAIL_SIDE = 16
"""Small enough to average a sensor's noise away."""
_VIVID_QUANTILE = 0.99
"""A set is judged by its vivid images, so that it may be dim, or mostly blank."""
_BLANK_BELOW = 0.05
"""Of their contrast. A plain object on a plain ground still has several times this."""


def contrasts(pixels: Tensor) -> Tensor:
    """(n,) the standard deviation over a thumbnail of uint8 (n, side, side, channels)."""
    thumbnails = F.interpolate(
        pixels.permute(0, 3, 1, 2), _THUMBNAIL_SIDE, mode="bilinear", antialias=True
    )
    return thumbnails.float().flatten(2).std(dim=2).mean(dim=1)


def are_blank(contrast: Tensor) -> Tensor:
    """(n,) which of a set's (n,) contrasts are next to none."""
    return contrast < _BLANK_BELOW * torch.quantile(contrast, _VIVID_QUANTILE)

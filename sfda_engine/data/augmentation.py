"""Random changes to a whole (n, height, width, channels) batch, on its device, on a scale of 255.

Random numbers are drawn on the host, so that a seed means the same on any device.
"""

import math
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional as F

Augment = Literal["none", "crop", "jitter", "strong"]


def random_crop(pixels: Tensor, size: tuple[int, int], flip: bool) -> Tensor:
    (count, *stored, _), (height, width) = pixels.shape, size
    spare = torch.tensor(stored) - torch.tensor(size) + 1
    if spare.max() > 1:
        corners = (torch.randint(int(spare.unique().prod()), (count, 2)) % spare).tolist()
        crops = zip(pixels, corners, strict=True)
        pixels = torch.stack([image[y : y + height, x : x + width] for image, (y, x) in crops])
    if flip:
        chosen = _beside(pixels, (torch.rand(count) < 0.5).nonzero()[:, 0])
        pixels = pixels.index_copy(0, chosen, pixels[chosen].flip(2))
    return pixels


def jittered(images: Tensor) -> Tensor:
    """Shifted by up to a seventh of a side, and turned by up to 10°."""
    count, size = len(images), min(images.shape[1:3])
    angle = _uniform(count, -1, 1) * math.radians(10)
    shift = torch.randint(-(size // 7), size // 7 + 1, (2, count)) * 2 / size
    return _warped(images, angle, torch.ones(2, count), shift, "zeros")


def distorted(images: Tensor) -> Tensor:
    """Zoomed in by up to a half, stretched, turned by up to 15°, and recoloured."""
    count = len(images)
    window = _uniform(count, 0.65, 1) * _uniform((2, count), 0.87, 1.13)
    shift = (1 - window).clamp_min(0.1) * _uniform((2, count), -1, 1)
    images = _warped(images, _uniform(count, -1, 1) * math.radians(15), window, shift, "border")
    brightness, contrast, saturation = _uniform((3, count, 1, 1), 0.6, 1.4)
    saturation *= torch.rand(count, 1, 1) > 0.2
    # All three, and a tint, are one linear map of an image's channels.
    channels = images.shape[3]
    mixing = saturation * torch.eye(channels) + (1 - saturation) / channels
    mixing = mixing * brightness * contrast * _uniform((count, 1, channels), 0.9, 1.1)
    grey = images.mean(dim=(1, 2, 3))[:, None, None] * _beside(images, brightness * (1 - contrast))
    mixed = torch.baddbmm(grey, images.flatten(1, 2), _beside(images, mixing))
    return mixed.clamp_(0, 255).view_as(images)


def _warped(images: Tensor, angle: Tensor, window: Tensor, shift: Tensor, padding: str) -> Tensor:
    """(n,) angles; the (2, n) width and height of the part shown, and its offset, in half sides."""
    cos, sin, (wide, tall), (x, y) = angle.cos(), angle.sin(), window, shift
    aspect = images.shape[1] / images.shape[2]  # Half sides differ, and a turn must not shear.
    rows = wide * cos, -tall * sin * aspect, x, wide * sin / aspect, tall * cos, y
    motion = torch.stack(rows, dim=1)
    planes = images.permute(0, 3, 1, 2)
    grid = F.affine_grid(_beside(images, motion.view(-1, 2, 3)), list(planes.shape), False)
    warped = F.grid_sample(planes, grid, padding_mode=padding, align_corners=False)
    return warped.permute(0, 2, 3, 1).contiguous()


def _uniform(shape: int | tuple[int, ...], low: float, high: float) -> Tensor:
    return torch.empty(shape).uniform_(low, high)


def _beside(images: Tensor, values: Tensor) -> Tensor:
    return values.to(images.device, non_blocking=True)

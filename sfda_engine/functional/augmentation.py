"""Random changes to a whole (n, channels, height, width) batch, each image its own, on its device.

Random numbers are drawn on the host, from `generator` or else torch's own, so that a seed means
the same on any device. All are fastest on images that are laid out with their channels last.
"""

import math
from typing import Literal

import torch
from torch import Generator, Tensor
from torch.nn import functional as F

Augment = Literal["none", "crop", "jitter", "strong"]


def random_crop(
    images: Tensor, size: tuple[int, int], flip: bool, generator: Generator | None = None
) -> Tensor:
    """Cut to a (height, width) `size`, and with `flip`, mirrored half of the time."""
    pixels, count, (height, width) = images.permute(0, 2, 3, 1), len(images), size
    if images.shape[2:] != size:
        tops, lefts = (
            torch.randint(side - kept + 1, (count,), generator=generator).tolist()
            for side, kept in zip(images.shape[2:], size, strict=True)
        )
        crops = zip(pixels, tops, lefts, strict=True)
        pixels = torch.stack([image[y : y + height, x : x + width] for image, y, x in crops])
    if flip:
        chosen = _beside(pixels, (torch.rand(count, generator=generator) < 0.5).nonzero()[:, 0])
        pixels = pixels.index_copy(0, chosen, pixels[chosen].flip(2))
    return pixels.permute(0, 3, 1, 2)


def random_jitter(images: Tensor, generator: Generator | None = None) -> Tensor:
    """Shifted by up to a seventh of a side, and turned by up to 10°."""
    count, size = len(images), min(images.shape[2:])
    angle = _uniform(count, -1, 1, generator) * math.radians(10)
    shift = torch.randint(-(size // 7), size // 7 + 1, (2, count), generator=generator) * 2 / size
    return _warped(images, angle, torch.ones(2, count), shift, "zeros")


def random_zoom(images: Tensor, smallest: float, generator: Generator | None = None) -> Tensor:
    """A part of each image, of a `smallest` share of its area or more, enlarged to the whole."""
    count = len(images)
    window = _uniform(count, smallest, 1, generator).sqrt().expand(2, count)
    shift = (1 - window) * _uniform((2, count), -1, 1, generator)
    return _warped(images, torch.zeros(count), window, shift, "border")


def random_distortion(
    images: Tensor, generator: Generator | None = None, white: float = 1
) -> Tensor:
    """Zoomed in by up to a half, stretched, turned by up to 15°, and recoloured, within 0 to
    `white`. This is the `strong` augmentation."""
    count, channels = images.shape[:2]

    def uniform(shape: int | tuple[int, ...], low: float, high: float) -> Tensor:
        return _uniform(shape, low, high, generator)

    window = uniform(count, 0.65, 1) * uniform((2, count), 0.87, 1.13)
    shift = (1 - window).clamp_min(0.1) * uniform((2, count), -1, 1)
    angle = uniform(count, -1, 1) * math.radians(15)
    pixels = _warped(images, angle, window, shift, "border").permute(0, 2, 3, 1)
    brightness, contrast, saturation = uniform((3, count, 1, 1), 0.6, 1.4)
    saturation *= uniform((count, 1, 1), 0, 1) > 0.2
    # All three, and a tint, are one linear map of an image's channels.
    mixing = saturation * torch.eye(channels) + (1 - saturation) / channels
    mixing = mixing * brightness * contrast * uniform((count, 1, channels), 0.9, 1.1)
    grey = pixels.mean(dim=(1, 2, 3))[:, None, None] * _beside(pixels, brightness * (1 - contrast))
    mixed = torch.baddbmm(grey, pixels.flatten(1, 2), _beside(pixels, mixing))
    return mixed.clamp_(0, white).view_as(pixels).permute(0, 3, 1, 2)


def _warped(images: Tensor, angle: Tensor, window: Tensor, shift: Tensor, padding: str) -> Tensor:
    """(n,) angles; the (2, n) width and height of the part shown, and its offset, in half sides."""
    cos, sin, (wide, tall), (x, y) = angle.cos(), angle.sin(), window, shift
    aspect = images.shape[2] / images.shape[3]  # Half sides differ, and a turn must not shear.
    rows = wide * cos, -tall * sin * aspect, x, wide * sin / aspect, tall * cos, y
    motion = torch.stack(rows, dim=1)
    grid = F.affine_grid(_beside(images, motion.view(-1, 2, 3)), list(images.shape), False)
    warped = F.grid_sample(images, grid, padding_mode=padding, align_corners=False)
    return warped.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)


def _uniform(
    shape: int | tuple[int, ...], low: float, high: float, generator: Generator | None
) -> Tensor:
    return torch.empty(shape).uniform_(low, high, generator=generator)


def _beside(images: Tensor, values: Tensor) -> Tensor:
    return values.to(images.device, non_blocking=True)

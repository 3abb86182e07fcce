"""How an image becomes the network's input: once at decoding, then batch by batch."""

import math
from typing import Annotated, Literal, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor
from torch.nn import functional as F

from sfda_engine.settings import Settings

Augment = Literal["none", "crop", "jitter"]


class Preprocessing(Settings):
    """Resize to `image_size / crop`, cut out `image_size`, scale to [0, 1] and normalise.

    `resize` either squashes the image to a square or scales its shorter side.
    """

    image_size: int = Field(ge=8, le=2048)
    channels: Literal[1, 3] = 3
    mean: tuple[float, ...]
    std: tuple[Annotated[float, Field(gt=0)], ...]
    crop: float = Field(default=1.0, ge=0.25, le=1)
    resize: Literal["squash", "shorter"] = "squash"
    interpolation: Literal["nearest", "bilinear", "bicubic", "lanczos"] = "bilinear"
    flip: bool = False

    @model_validator(mode="after")
    def _one_value_a_channel(self) -> Self:
        if {len(self.mean), len(self.std)} - {1, self.channels}:
            raise ValueError(f"--mean and --std take one value, or one a channel ({self.channels})")
        if max(*self.mean, *self.std) > 1:
            raise ValueError("--mean and --std are on a scale of 0 to 1; divide yours by 255")
        return self

    @property
    def stored_size(self) -> int:
        """The side of a decoded image, with the margin that random crops move in."""
        return math.floor(self.image_size / self.crop)

    @property
    def margin(self) -> int:
        return round((self.stored_size - self.image_size) / 2)

    @property
    def input_shape(self) -> tuple[int, int, int]:
        return self.channels, self.image_size, self.image_size

    def describe(self) -> str:
        how = "squashed" if self.resize == "squash" else "shorter side"
        return (
            f"{'RGB' if self.channels == 3 else 'grey'}, {how} to {self.stored_size} px "
            f"({self.interpolation}), centre {self.image_size} px, mean {list(self.mean)}, "
            f"std {list(self.std)}, {'flips' if self.flip else 'no flips'} in training"
        )

    def inputs(self, pixels: Tensor, augment: Augment = "none") -> Tensor:
        """Decoded uint8 (n, side, side, channels) to float (n, channels, size, size)."""
        if augment == "none":
            window = slice(self.margin, self.margin + self.image_size)
            pixels = pixels[:, window, window]
        else:
            pixels = _random_crop(pixels, self.image_size, self.flip)
        images = pixels.to(torch.float32, memory_format=torch.contiguous_format)
        if augment == "jitter":
            images = _jitter(images)
        # Along whole rows, since a broadcast over three interleaved channels is not vectorised.
        mean, std = (
            torch.tensor(values).expand(self.image_size, self.channels).flatten().to(images.device)
            for values in (self.mean, self.std)
        )
        images.flatten(2).sub_(255 * mean).div_(255 * std)
        return images.permute(0, 3, 1, 2)


def _random_crop(pixels: Tensor, size: int, flip: bool) -> Tensor:
    count, side = pixels.shape[:2]
    if side > size:
        corners = torch.randint(side - size + 1, (count, 2)).tolist()
        crops = zip(pixels, corners, strict=True)
        pixels = torch.stack([image[y : y + size, x : x + size] for image, (y, x) in crops])
    if flip:
        chosen = (torch.rand(count) < 0.5).nonzero()[:, 0].to(pixels.device)
        pixels = pixels.index_copy(0, chosen, pixels[chosen].flip(2))
    return pixels


def _jitter(images: Tensor) -> Tensor:
    """Shift (n, size, size, channels) by up to a seventh of a side and turn it by up to 10°."""
    count, size = images.shape[:2]
    angle = torch.empty(count).uniform_(-1, 1) * math.radians(10)
    x, y = torch.randint(-(size // 7), size // 7 + 1, (2, count)) * 2 / size
    cos, sin = angle.cos(), angle.sin()
    motion = torch.stack([cos, -sin, x, sin, cos, y], dim=1).view(count, 2, 3).to(images.device)
    planes = images.permute(0, 3, 1, 2)
    grid = F.affine_grid(motion, list(planes.shape), align_corners=False)
    return F.grid_sample(planes, grid, align_corners=False).permute(0, 2, 3, 1).contiguous()

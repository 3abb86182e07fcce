"""How an image becomes the network's input: once at decoding, then batch by batch."""

import math
from functools import cache
from typing import Annotated, Literal, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor

from sfda_engine.data.augmentation import Augment, distorted, jittered, random_crop
from sfda_engine.settings import Settings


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

    def varies(self, augment: Augment) -> bool:
        """Whether `inputs` is random."""
        idle = augment == "crop" and not self.flip and self.stored_size == self.image_size
        return augment != "none" and not idle

    def inputs(self, pixels: Tensor, augment: Augment = "none") -> Tensor:
        """Decoded uint8 (n, side, side, channels) to float (n, channels, size, size)."""
        if augment == "none":
            window = slice(self.margin, self.margin + self.image_size)
            pixels = pixels[:, window, window]
        else:
            pixels = random_crop(pixels, self.image_size, self.flip)
        images = pixels.to(torch.float32, memory_format=torch.contiguous_format)
        if augment in ("jitter", "strong"):
            images = jittered(images) if augment == "jitter" else distorted(images)
        mean, std = (
            _along_a_row(x, *images.shape[2:], images.device) for x in (self.mean, self.std)
        )
        images.flatten(2).sub_(mean).div_(std)
        return images.permute(0, 3, 1, 2)


@cache
def _along_a_row(
    values: tuple[float, ...], size: int, channels: int, device: torch.device
) -> Tensor:
    """A broadcast over three interleaved channels is not vectorised; one over whole rows is."""
    return 255 * torch.tensor(values, device=device).expand(size, channels).flatten()

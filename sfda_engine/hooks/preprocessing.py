"""How an image becomes the network's input: once at decoding, then batch by batch."""

import math
import re
from collections.abc import Callable
from functools import cache
from typing import Annotated, Any, Literal, Self

import torch
from pydantic import BeforeValidator, Field, model_validator
from torch import Generator, Tensor

from sfda_engine.functional.augmentation import random_crop, random_distortion, random_jitter
from sfda_engine.settings import Settings


def _sides(value: Any) -> Any:
    """One number for a square, however it was written."""
    sides = re.split("[x×, ]+", value.strip().lower()) if isinstance(value, str) else value
    if isinstance(sides, list | tuple) and len(set(sides)) == 1:
        return sides[0]
    return sides


Side = Annotated[int, Field(ge=8, le=2048)]
ImageSize = Annotated[Side | tuple[Side, Side], BeforeValidator(_sides)]


def crop_share(size: int, stored: int) -> float:
    """The `crop` that leads from `stored` pixels to `size`, in spite of rounding."""
    share = size / stored
    return share if math.floor(size / share) == stored else math.nextafter(share, 0)


class Preprocessing(Settings):
    """Resize to `image_size / crop`, cut out `image_size`, scale to [0, 1] and normalise.

    Attributes:
        image_size: A square's side, or a height and a width.
        resize: Squash the image to that shape, or scale its shorter side.
        bgr: The model takes blue first, and `mean` and `std` are in that order.
        white_level: The value of white in images of more than 8 bits.
        clip: The user set that level, so higher values are white too, and do not raise it.
    """

    image_size: ImageSize
    channels: Literal[1, 3] = 3
    mean: tuple[float, ...]
    std: tuple[Annotated[float, Field(gt=0)], ...]
    crop: float = Field(default=1.0, ge=0.25, le=1)
    resize: Literal["squash", "shorter"] = "squash"
    interpolation: Literal["nearest", "bilinear", "bicubic", "lanczos"] = "bilinear"
    flip: bool = False
    bgr: bool = False
    white_level: int | None = Field(default=None, ge=1)
    clip: bool = False

    @model_validator(mode="after")
    def _one_value_a_channel(self) -> Self:
        if {len(self.mean), len(self.std)} - {1, self.channels}:
            raise ValueError(f"--mean and --std take one value, or one a channel ({self.channels})")
        if max(*self.mean, *self.std) > 1:
            raise ValueError("--mean and --std are on a scale of 0 to 1; divide yours by 255")
        return self

    @property
    def size(self) -> tuple[int, int]:
        """The input's height and width."""
        return (self.image_size,) * 2 if isinstance(self.image_size, int) else self.image_size

    @property
    def stored_shape(self) -> tuple[int, int, int]:
        # That of a decoded image, with the margin that random crops move in.
        height, width = (math.floor(side / self.crop) for side in self.size)
        return height, width, self.channels

    @property
    def margins(self) -> list[int]:
        return [round((a - b) / 2) for a, b in zip(self.stored_shape, self.size, strict=False)]

    @property
    def input_shape(self) -> tuple[int, int, int]:
        return self.channels, *self.size

    def describe(self) -> str:
        how = "squashed" if self.resize == "squash" else "shorter side"
        colours = "grey" if self.channels == 1 else "BGR" if self.bgr else "RGB"
        white = f", white at {self.white_level} past 8 bits" if self.white_level else ""
        stored, size = (
            "×".join(map(str, dict.fromkeys(x[:2]))) for x in (self.stored_shape, self.size)
        )
        return (
            f"{colours}{white}, {how} to {stored} px ({self.interpolation}), centre {size} px, "
            f"mean {list(self.mean)}, std {list(self.std)}, "
            f"{'flips' if self.flip else 'no flips'} in training"
        )

    def normalised(self, images: Tensor) -> Tensor:
        """(n, channels, height, width) images from 0 to 1, as the network takes them."""
        mean, std = self._statistics(images)
        return (images - mean) / std

    def denormalised(self, inputs: Tensor) -> Tensor:
        """The reverse: a batch's `inputs` as images from 0 to 1."""
        mean, std = self._statistics(inputs)
        return inputs * std + mean

    def _statistics(self, images: Tensor) -> list[Tensor]:
        rows = (_along_a_row(x, 1, self.channels, images.device) for x in (self.mean, self.std))
        return [row[:, None, None] / 255 for row in rows]

    def varies(self, augment: str) -> bool:
        idle = augment == "crop" and not self.flip and self.stored_shape[:2] == self.size
        return augment != "none" and not idle

    def cropped(self, pixels: Tensor, augment: str, generator: Generator | None = None) -> Tensor:
        # From decoded uint8 (n, *stored_shape), to (n, *input_shape).
        pixels = pixels.permute(0, 3, 1, 2)
        if augment != "none":
            return random_crop(pixels, self.size, self.flip, generator)
        (top, left), (height, width) = self.margins, self.size
        return pixels[:, :, top : top + height, left : left + width]

    def finished(
        self,
        crops: Tensor,
        augment: str | Callable[[Tensor], Tensor] = "none",
        generator: Generator | None = None,
    ) -> Tensor:
        crops = crops.flip(1) if self.bgr else crops
        pixels = crops.permute(0, 2, 3, 1).to(torch.float32, memory_format=torch.contiguous_format)
        images = pixels.permute(0, 3, 1, 2)
        if callable(augment):
            return self.normalised(augment(images.div_(255)))
        if augment == "jitter":
            images = random_jitter(images, generator)
        elif augment == "strong":
            images = random_distortion(images, generator, white=255)
        shape = images.shape[3], self.channels
        mean, std = (_along_a_row(x, *shape, images.device) for x in (self.mean, self.std))
        images.permute(0, 2, 3, 1).flatten(2).sub_(mean).div_(std)
        return images

    def inputs(self, pixels: Tensor) -> Tensor:
        return self.finished(self.cropped(pixels, "none"))


@cache
def _along_a_row(
    values: tuple[float, ...], size: int, channels: int, device: torch.device
) -> Tensor:
    """A broadcast over three interleaved channels is not vectorised; one over whole rows is."""
    return 255 * torch.tensor(values, device=device).expand(size, channels).flatten()

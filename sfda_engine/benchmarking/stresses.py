"""What users' images suffer: camera faults, and mixes of classes that are not even."""

import io
from collections.abc import Callable, Sequence

import numpy as np
from numpy.random import Generator
from PIL import Image, ImageFilter

_FRAMES_IN_A_BURST = 6


def _dark(pixels: np.ndarray, random: Generator) -> np.ndarray:
    _as_image(0.25 * pixels + random.normal(0, 4, pixels.shape)).save(
        file := io.BytesIO(), "JPEG", quality=60
    )
    return np.asarray(Image.open(file))


def _blurred(pixels: np.ndarray, _: Generator) -> np.ndarray:
    return np.asarray(_as_image(pixels).filter(ImageFilter.GaussianBlur(len(pixels) / 45)))


FAULTS: dict[str, Callable[[np.ndarray, Generator], np.ndarray]] = {
    "same": lambda pixels, _: pixels,
    "noise": lambda pixels, random: pixels + random.normal(0, 22, pixels.shape),
    "blur": _blurred,
    "dark": _dark,
    "haze": lambda pixels, _: 0.3 * pixels + 130,
    "cast": lambda pixels, _: 255 * (pixels / 255) ** np.array([0.45, 1, 2.2]),
}
MIXES = ("even", "tail", "few", "dominant", "bursts", "junk", "small")


def with_fault(image: Image.Image, fault: str, random: Generator) -> Image.Image:
    return _as_image(FAULTS[fault](np.asarray(image.convert("RGB")), random))


def kept_in_mix(labels: np.ndarray, classes: int, mix: str, random: Generator) -> np.ndarray:
    """(n,) which of (n,) shuffled labels a mix keeps."""
    rank, place = random.permutation(classes)[labels], np.arange(len(labels))
    chances = {
        "tail": 0.1 ** (rank / (classes - 1)),
        "few": rank < max(1, classes // 3),
        "dominant": np.where(rank < max(1, classes // 5), 1, 0.07),
        "bursts": place < len(labels) // 3,
        "small": place < 10 * classes,
    }
    return random.random(len(labels)) < chances.get(mix, 1)


def burst(image: Image.Image, random: Generator) -> Sequence[Image.Image]:
    """Frames of one scene, from a camera that shakes a little."""
    pixels, shifts = np.asarray(image), random.integers(-2, 3, (_FRAMES_IN_A_BURST, 2))
    return [
        _as_image(np.roll(pixels, tuple(x), (0, 1)) + random.normal(0, 2, pixels.shape))
        for x in shifts
    ]


def covered_lens(side: int, random: Generator) -> Image.Image:
    return _as_image(random.normal(12, 5, (side, side, 3)))


def _as_image(pixels: np.ndarray) -> Image.Image:
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))

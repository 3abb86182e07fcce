"""From image files, however they were saved, to uint8 arrays of one size."""

import math
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from sfda_engine import ranks
from sfda_engine.data.bit_depth import MAX_PIXELS, is_deep, opened, to_8_bits, values
from sfda_engine.data.images import Images, Picture
from sfda_engine.errors import InputError
from sfda_engine.hooks.preprocessing import Preprocessing
from sfda_engine.progress import Reporter

_CHUNK_BYTES = 2**24
_SKIPS_SHOWN = 10


def decode(
    picture: Picture,
    preprocessing: Preprocessing,
    white_level: int | None = None,
    fast: bool = True,
) -> np.ndarray:
    """One image as uint8 (height, width, channels)."""
    shape = preprocessing.stored_shape
    if isinstance(picture, Path):
        with opened(picture) as file:
            if fast:  # A JPEG decodes much faster at a fraction of its size. Twice ours will do.
                file.draft(None, (2 * max(shape[:2]),) * 2)
            if not is_deep(file):
                ImageOps.exif_transpose(file, in_place=True)
            return decode(file, preprocessing, white_level)
    picture = _in_8_bits(picture, white_level)
    if isinstance(picture, np.ndarray) and picture.shape == shape:
        return picture
    image = _resize(_opaque(_as_image(picture), "RGB" if shape[2] == 3 else "L"), preprocessing)
    return np.asarray(image).reshape(shape)


def decode_row(
    images: Images, row: int, preprocessing: Preprocessing, fast: bool = True
) -> np.ndarray:
    return decode(images.get(row), preprocessing, images.white_level_of(row), fast)


def viewable(images: Images, row: int) -> Image.Image:
    """An image at its own size, upright and in 8 bits, for a person to look at."""
    picture = images.get(row)
    if isinstance(picture, Path):
        with opened(picture) as file:
            picture = values(file) if is_deep(file) else ImageOps.exif_transpose(file)
    picture = _in_8_bits(picture, images.white_level_of(row))
    image = _as_image(picture)
    return _opaque(image, "L" if image.mode == "L" else "RGB")


def _in_8_bits(
    picture: Image.Image | np.ndarray, white_level: int | None
) -> Image.Image | np.ndarray:
    return to_8_bits(values(picture), white_level) if is_deep(picture) else picture


def _as_image(picture: Image.Image | np.ndarray) -> Image.Image:
    if isinstance(picture, np.ndarray):
        return Image.fromarray(picture[..., 0] if picture.shape[2] == 1 else picture)
    return picture


def _opaque(image: Image.Image, mode: str) -> Image.Image:
    if image.mode == "F":
        raise ValueError("its pixels are floats of unknown range; save it with 8 or 16 bits")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == mode else image.convert(mode)


def _resize(image: Image.Image, preprocessing: Preprocessing) -> Image.Image:
    tall, wide, _ = preprocessing.stored_shape
    resample = Image.Resampling[preprocessing.interpolation.upper()]
    if preprocessing.resize == "squash":
        return image.resize((wide, tall), resample)
    # Rounded as torchvision's Resize and CenterCrop do, or for an oblong as timm does, so that the
    # centre has the very same pixels.
    scale = max(Fraction(wide, image.width), Fraction(tall, image.height))
    width, height = ((int if wide == tall else round)(scale * length) for length in image.size)
    if width * height > MAX_PIXELS:
        raise ValueError(f"{image.width} × {image.height} is too narrow to crop from")
    top, left = (
        round((length - size) / 2) - margin
        for length, size, margin in zip(
            (height, width), preprocessing.size, preprocessing.margins, strict=True
        )
    )
    return image.resize((width, height), resample).crop((left, top, left + wide, top + tall))


@dataclass(frozen=True)
class Chunk:
    """Decoded images: (n,) positions in their set, and uint8 (n, height, width, channels)."""

    rows: Tensor
    pixels: Tensor


def attempt(images: Images, row: int, preprocessing: Preprocessing) -> np.ndarray | str:
    """The pixels, or why there are none."""
    try:
        return decode_row(images, row, preprocessing)
    except InputError, MemoryError:
        raise
    except Exception as error:  # Pillow's decoders raise many kinds on a damaged file.
        unidentified = isinstance(error, Image.UnidentifiedImageError)
        reason = "not an image that Pillow can read" if unidentified else str(error)
        return getattr(error, "strerror", None) or reason


def scan(
    images: Images,
    preprocessing: Preprocessing,
    skipped: dict[int, str],
    reporter: Reporter,
    only: Sequence[int] | None = None,
) -> Iterator[Chunk]:
    """Decode a set, or `only` some rows, in order. Unreadable images are noted in `skipped`."""

    def read(rows: Sequence[int]) -> list[np.ndarray | str]:
        return [attempt(images, row, preprocessing) for row in rows]

    wanted, threads = range(len(images)) if only is None else only, torch.get_num_threads()
    image_bytes = 3 * math.prod(preprocessing.stored_shape[:2])
    length = min(2048, max(16, _CHUNK_BYTES // image_bytes // 16 * 16))
    with (
        ThreadPoolExecutor(threads) as pool,
        reporter.task(f"read {Path(images.origin).name}", len(wanted)) as advance,
    ):
        for start in range(0, len(wanted), length):
            rows = wanted[start : start + length]
            own = rows[ranks.share(len(rows))]
            # Handing a thread one small file at a time costs more than decoding it.
            size = max(1, len(own) // (8 * threads))
            parts = (own[first : first + size] for first in range(0, len(own), size))
            # Threads only slow down arrays in memory, and a Dataset may not be safe in them.
            done = (pool.map if images.has_a_file_each else map)(read, parts)
            decoded = ranks.gathered([each for part in done for each in part])
            found = dict(zip(rows, decoded, strict=True))
            good = {row: each for row, each in found.items() if not isinstance(each, str)}
            skipped |= {row: each for row, each in found.items() if isinstance(each, str)}
            if good:
                pixels = torch.from_numpy(np.stack(list(good.values())))
                yield Chunk(torch.tensor(list(good)), pixels)
            advance(len(rows), "")
    if len(skipped) == len(images):
        raise InputError(
            f"no image in {images.origin} can be read. {images.names[0]}: {skipped[0]}"
        )


def all_skipped(images: Images, unreadable: Mapping[int, str]) -> dict[str, str]:
    """By name, why each thing in a set was not read."""
    named = {images.names[row]: reason for row, reason in sorted(unreadable.items())}
    return {**named, **images.passed_over}


def report_skipped(images: Images, unreadable: Mapping[int, str], reporter: Reporter) -> None:
    skipped = all_skipped(images, unreadable)
    for name, reason in list(skipped.items())[:_SKIPS_SHOWN]:
        reporter.say(f"Skipped {name}: {reason}", "yellow")
    if len(skipped) > _SKIPS_SHOWN:
        reporter.say(f"Skipped {len(skipped)} images of {images.origin} in all.", "yellow")

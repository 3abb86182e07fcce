"""From image files, however they were saved, to uint8 squares."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from sfda_engine import ranks
from sfda_engine.data.images import Images, Picture
from sfda_engine.data.preprocessing import Preprocessing
from sfda_engine.errors import InputError
from sfda_engine.progress import Reporter

MAX_PIXELS = 80_000_000
_CHUNK_BYTES = 2**24
_SKIPS_SHOWN = 10


def decode(picture: Picture, preprocessing: Preprocessing) -> np.ndarray:
    """One image as uint8 (side, side, channels)."""
    side, channels = preprocessing.stored_size, preprocessing.channels
    if isinstance(picture, Path):
        with Image.open(picture) as file:
            if file.width * file.height > MAX_PIXELS:
                raise ValueError(
                    f"{file.width} × {file.height} is past the limit of {MAX_PIXELS:,} pixels"
                )
            # A JPEG decodes much faster at a fraction of its size. Twice ours loses nothing.
            file.draft(None, (2 * side, 2 * side))
            ImageOps.exif_transpose(file, in_place=True)
            return decode(file, preprocessing)
    if isinstance(picture, np.ndarray):
        if picture.shape == (side, side, channels):
            return picture
        picture = Image.fromarray(picture[..., 0] if picture.shape[2] == 1 else picture)
    image = _resize(_eight_bit(picture, "RGB" if channels == 3 else "L"), preprocessing)
    return np.asarray(image).reshape(side, side, channels)


def _eight_bit(image: Image.Image, mode: str) -> Image.Image:
    if image.mode == "F":
        raise ValueError("its pixels are floats of unknown range; save it with 8 or 16 bits")
    if image.mode.startswith("I"):  # Pillow's own conversion clips 16 bits to white.
        image = Image.fromarray((np.asarray(image) / 257).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == mode else image.convert(mode)


def _resize(image: Image.Image, preprocessing: Preprocessing) -> Image.Image:
    side = preprocessing.stored_size
    resample = Image.Resampling[preprocessing.interpolation.upper()]
    if preprocessing.resize == "squash":
        return image.resize((side, side), resample)
    # Rounded as torchvision's Resize and CenterCrop do, so the centre has the very same pixels.
    width, height = (int(side * length / min(image.size)) for length in image.size)
    if width * height > MAX_PIXELS:
        raise ValueError(f"{image.width} × {image.height} is too narrow to crop a square from")
    left, top = (
        round((length - preprocessing.image_size) / 2) - preprocessing.margin
        for length in (width, height)
    )
    return image.resize((width, height), resample).crop((left, top, left + side, top + side))


@dataclass(frozen=True)
class Chunk:
    """Decoded images: (n,) positions in their set, and uint8 (n, side, side, channels)."""

    rows: Tensor
    pixels: Tensor


def attempt(images: Images, row: int, preprocessing: Preprocessing) -> np.ndarray | str:
    """The pixels, or why there are none."""
    try:
        return decode(images.get(row), preprocessing)
    except (InputError, MemoryError):
        raise
    except Exception as error:  # Pillow's decoders raise many kinds on a damaged file.
        unidentified = isinstance(error, Image.UnidentifiedImageError)
        reason = "not an image that Pillow can read" if unidentified else str(error)
        return getattr(error, "strerror", None) or reason


def scan(
    images: Images, preprocessing: Preprocessing, skipped: dict[int, str], reporter: Reporter
) -> Iterator[Chunk]:
    """Decode a whole set in order. Unreadable images are left out and noted in `skipped`."""

    def read(rows: range) -> list[np.ndarray | str]:
        return [attempt(images, row, preprocessing) for row in rows]

    length = min(2048, max(16, _CHUNK_BYTES // (3 * preprocessing.stored_size**2) // 16 * 16))
    from_files, threads = len(images.files) == len(images), torch.get_num_threads()
    with (
        ThreadPoolExecutor(threads) as pool,
        reporter.task(f"read {Path(images.origin).name}", len(images)) as advance,
    ):
        for start in range(0, len(images), length):
            rows = range(start, min(start + length, len(images)))
            own = rows[ranks.share(len(rows))]
            # Handing a thread one small file at a time costs more than decoding it.
            size = max(1, len(own) // (8 * threads))
            parts = (own[first : first + size] for first in range(0, len(own), size))
            # Threads only slow down arrays in memory, and a Dataset may not be safe in them.
            done = (pool.map if from_files else map)(read, parts)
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


def report_skipped(images: Images, skipped: dict[int, str], reporter: Reporter) -> None:
    for row in sorted(skipped)[:_SKIPS_SHOWN]:
        reporter.say(f"Skipped {images.names[row]}: {skipped[row]}", "yellow")
    if len(skipped) > _SKIPS_SHOWN:
        reporter.say(f"Skipped {len(skipped)} images of {images.origin} in all.", "yellow")

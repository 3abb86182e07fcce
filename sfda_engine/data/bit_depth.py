"""Images of more than 8 bits: reading all of their bits, and finding a set's white level.

A 12-bit camera fills a sixteenth of a 16-bit file's range, and no format says so.
"""

import contextlib
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps

from sfda_engine.data.images import Images
from sfda_engine.errors import InputError

MAX_PIXELS = 80_000_000
_ALWAYS_ONE_8_BIT_PAGE = (".jpg", ".jpeg", ".jpe", ".jfif", ".bmp")
_PNG_DEPTH = slice(24, 25)
"""Where a PNG's header has its bits a channel. Reading that is ten times as fast as Pillow."""
_OTHER_BYTE = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}


@contextlib.contextmanager
def opened(path: Path) -> Iterator[Any]:
    with Image.open(path) as file:
        if file.width * file.height > MAX_PIXELS:
            raise ValueError(
                f"{file.width} × {file.height} is past the limit of {MAX_PIXELS:,} pixels"
            )
        yield file


def is_deep(picture: Image.Image | np.ndarray) -> bool:
    if isinstance(picture, np.ndarray):
        return picture.dtype != np.uint8
    return picture.mode.startswith("I") or bool(_colour_layout(picture))


def _colour_layout(image: Any) -> str:
    """Such as `RGB;16B`, if it is a file of 16-bit colour that is not yet loaded."""
    arguments = image.tile[0].args if getattr(image, "tile", None) else ""
    layout = arguments[0] if isinstance(arguments, tuple) and arguments else arguments
    colour = isinstance(layout, str) and layout[:-1] in ("RGB;16", "RGBA;16", "RGBX;16")
    return str(layout) if colour else ""


def values(picture: Any) -> np.ndarray:
    """(height, width, channels) whole numbers, upright, of a picture that `is_deep`."""
    if isinstance(picture, np.ndarray):
        return picture
    layout = _colour_layout(picture)
    upper = np.asarray(ImageOps.exif_transpose(picture))
    if not layout:
        return upper[..., None]
    # Pillow keeps only the upper byte of 16-bit colour. The other byte order gives the lower.
    with opened(picture.filename) as again:
        other = layout[:-1] + _OTHER_BYTE[layout[-1]]
        again.tile = [
            tile._replace(args=other if tile.args == layout else (other, *tile.args[1:]))
            for tile in again.tile
        ]
        return upper.astype(np.uint16) << 8 | np.asarray(ImageOps.exif_transpose(again))


def to_8_bits(deep: np.ndarray, white_level: int | None) -> np.ndarray:
    if white_level is None:
        raise InputError("only some of the images have more than 8 bits. Give --white-level.")
    return (deep * np.float32(255 / white_level)).round().clip(0, 255).astype(np.uint8)


def surveyed(images: Images, given: int | None = None, saved: int | None = None) -> Images:
    """With its white level, and a note of any further pages, which are not read.

    That is the one `given`, or else a model's `saved` one if no value is past it, or else that of
    the fewest bits that hold every value.
    """
    pages: dict[str, str] = {}

    def inspected(row: int) -> tuple[int, int] | None:
        with contextlib.suppress(OSError, ValueError, SyntaxError, EOFError):  # Decoding says why.
            if not isinstance(picture := images.get(row), Path):
                return extremes(picture)
            with opened(picture) as file:
                found = extremes(file)
                if (count := getattr(file, "n_frames", 1)) > 1:
                    pages[f"{images.names[row]}, pages 2 to {count}"] = "only the first is read"
                return found
        return None

    def extremes(picture: Any) -> tuple[int, int] | None:
        if not is_deep(picture):
            return None
        colours = np.zeros(1) if given else values(picture)[..., :3]
        return int(colours.min()), int(colours.max())

    rows = range(len(images))
    if images.has_a_file_each:
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            found = list(pool.map(inspected, (r for r in rows if not _is_plain(images.files[r]))))
    else:
        found = list(map(inspected, rows)) if inspected(0) else []
    images = replace(images, passed_over={**images.passed_over, **dict(sorted(pages.items()))})
    if not (ranges := [each for each in found if each]):
        return images
    if min(ranges)[0] < 0:
        raise InputError(
            f"{images.origin} has negative pixel values. Scale them as your model expects, or give "
            "--white-level to read them as black."
        )
    highest = max(high for _, high in ranges)
    fitting = saved if saved and highest <= saved else 2 ** max(8, highest.bit_length()) - 1
    return replace(images, white_level=given or fitting)


def _is_plain(picture: Path) -> bool:
    suffix = picture.suffix.lower()
    if suffix != ".png":
        return suffix in _ALWAYS_ONE_8_BIT_PAGE
    with contextlib.suppress(OSError), picture.open("rb", buffering=0) as file:
        return file.read(_PNG_DEPTH.stop)[_PNG_DEPTH] != b"\x10"
    return True

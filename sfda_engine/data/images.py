"""A set of images as it is listed, before any is decoded."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
from PIL import Image

# HEIC and raw files are listed so that they are reported as unreadable, not silently missed.
SUFFIXES = (
    *("jpg", "jpeg", "jfif", "png", "bmp", "gif", "tif", "tiff", "webp", "avif", "ppm", "pgm"),
    *("heic", "heif", "dng"),
)
_DOTTED = tuple(f".{suffix}" for suffix in SUFFIXES)

Picture = Path | Image.Image | np.ndarray


def is_image_name(name: str) -> bool:
    return name.lower().endswith(_DOTTED)


@dataclass(frozen=True)
class Images:
    """Attributes:
    origin: Where they came from, for messages.
    names: Each image's path relative to the set, or its position.
    get: An image by position: a file, a Pillow image or a uint8 (height, width, channels) array.
    labels: Each image's label as written, or None where it has none.
    numbered: Whether whole-number labels may be class positions. Folder names never are.
    files: The files whose state decides whether cached features are still good.
    """

    origin: str
    names: Sequence[str]
    get: Callable[[int], Picture]
    labels: Sequence[str | None]
    numbered: bool = True
    files: Sequence[Path] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.names)

    @cached_property
    def files_key(self) -> str | None:
        """A digest that changes when any file is replaced or edited; None if there are none."""
        digest = hashlib.sha256()
        for path in self.files:
            try:
                stat = path.stat()
                state = (stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
            except OSError:
                state = None
            digest.update(ascii((str(path.absolute()), state)).encode())
        return digest.hexdigest() if self.files else None

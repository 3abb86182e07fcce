"""A set of images as it is listed, before any is decoded."""

import hashlib
import os
from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from pathlib import Path

import numpy as np
from PIL import Image

Picture = Path | Image.Image | np.ndarray


@dataclass(frozen=True)
class Images:
    """Attributes:
    origin: Where they came from, for messages.
    names: Each image's path relative to the set, or its position.
    get: An image by position: a file, a Pillow image or a (height, width, channels) array.
    labels: Each image's label as written, or None where it has none.
    numbered: Whether whole-number labels may be class positions. Folder names never are.
    files: The file that holds each image; none for images that came in memory.
    passed_over: What is there and is not read, by name, with the reason.
    white_level: The value of white in those that have more than 8 bits.
    parts: The sets that this one pools.
    """

    origin: str
    names: Sequence[str]
    get: Callable[[int], Picture]
    labels: Sequence[str | None]
    numbered: bool = True
    files: Sequence[Path] = field(default_factory=list)
    passed_over: Mapping[str, str] = field(default_factory=dict)
    white_level: int | None = None
    parts: Sequence[Images] = ()

    def __len__(self) -> int:
        return len(self.names)

    @cached_property
    def has_a_file_each(self) -> bool:
        return bool(self.files) and all(
            isinstance(part.get(0), Path) for part in self.parts or [self]
        )

    def white_level_of(self, row: int) -> int | None:
        if not self.parts:
            return self.white_level
        return self.parts[bisect_right(self._ends, row)].white_level

    @cached_property
    def _ends(self) -> list[int]:
        return list(accumulate(map(len, self.parts)))

    @cached_property
    def stamps(self) -> np.ndarray | None:
        """(n,) numbers that change when an image's file is replaced or edited, if all have one."""
        if not self.files:
            return None
        if self.parts:
            return np.concatenate([part.stamps for part in self.parts if part.stamps is not None])
        states = {path: _state(path) for path in set(self.files)}
        # Names tell apart the images of one file, and must not tie any other to its set's root.
        inner = [""] * len(self) if self.has_a_file_each else self.names
        texts = (
            ascii((states[path], name, self.white_level)).encode()
            for path, name in zip(self.files, inner, strict=True)
        )
        return np.frombuffer(bytearray().join(hashlib.sha256(t).digest()[:8] for t in texts), "i8")


def _state(path: Path) -> tuple:
    try:
        stat = path.stat()
    except OSError:
        return (str(path),)
    return str(path.absolute()), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def pooled(sets: Sequence[Images]) -> Images:
    """Several sets as one. Each name starts with the part of its set's path that tells it apart."""
    if len(sets) == 1:
        return sets[0]
    origins = [part.origin for part in sets]
    on_disk = all(part.files for part in sets)
    if on_disk:
        root = os.path.commonpath([Path(origin).absolute().parent for origin in origins])
        prefixes = [Path(origin).absolute().relative_to(root).as_posix() for origin in origins]
    else:
        prefixes = [str(number) for number, _ in enumerate(sets, start=1)]
    named = list(zip(prefixes, sets, strict=True))
    places = [(part, row) for part in sets for row in range(len(part))]
    return Images(
        " + ".join(origins),
        [f"{prefix}/{name}" for prefix, part in named for name in part.names],
        lambda row: places[row][0].get(places[row][1]),
        [label for part in sets for label in part.labels],
        files=[file for part in sets for file in part.files] if on_disk else [],
        passed_over={f"{p}/{n}": why for p, part in named for n, why in part.passed_over.items()},
        white_level=max((part.white_level for part in sets if part.white_level), default=None),
        parts=sets,
    )

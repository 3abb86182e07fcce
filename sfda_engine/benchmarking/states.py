"""Telling whether the files behind a finished run have changed, without reading them."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from sfda_engine.data.images import Images


@dataclass(frozen=True)
class State:
    """`digest` covers names, labels, sizes and times, which are alike on every machine that shares
    a disk. `modified` is the latest of those times."""

    digest: str = ""
    modified: float = 0

    @classmethod
    def of_images(cls, sets: Sequence[Images]) -> State:
        files = list(dict.fromkeys(file for each in sets for file in each.files))
        state = cls._of(files, [(list(each.names), list(each.labels)) for each in sets])
        # Taking a file away shows only in its folder's time.
        folders = cls._of(
            {file.parent for each in sets if each.has_a_file_each for file in each.files}
        )
        return cls(state.digest, max(state.modified, folders.modified))

    @classmethod
    def of_options(cls, values: Iterable[object]) -> State:
        """Of those values that name a file, or a folder of files."""
        paths = [Path(value).expanduser() for value in values if isinstance(value, str)]
        files = (file for path in paths for file in (path, *sorted(path.glob("*"))))
        return cls._of([file for file in files if file.is_file()])

    @classmethod
    def _of(cls, paths: Iterable[Path], more: object = None) -> State:
        stats = [path.stat() for path in paths if path.exists()]
        described = ascii(([(each.st_size, each.st_mtime_ns) for each in stats], more))
        return cls(_digest(described), max((each.st_mtime for each in stats), default=0))

    def __add__(self, other: State) -> State:
        return State(_digest(self.digest + other.digest), max(self.modified, other.modified))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]

"""Folders of images, flat or with a sub-folder a class."""

import os
from collections.abc import Iterator
from pathlib import Path

from sfda_engine.data.images import SUFFIXES, Images, is_image_name
from sfda_engine.errors import InputError

_THUMBNAIL_FOLDERS = ("__MACOSX", "@eaDir")


def read_folder(folder: Path) -> Images:
    found = sorted(_walk(folder, (), frozenset()))
    if not found:
        raise InputError(f"{folder} holds no images (looked for {', '.join(SUFFIXES[:9])}).")
    # A level such as `images/`, which holds all the others, names no class.
    level = 0
    while all(len(parts) > level + 2 and parts[level] == found[0][level] for parts in found):
        level += 1
    labels = [parts[level] if len(parts) > level + 1 else None for parts in found]
    names = ["/".join(parts) for parts in found]
    files = [folder / name for name in names]
    return Images(str(folder), names, files.__getitem__, labels, numbered=False, files=files)


def _walk(
    folder: Path, parts: tuple[str, ...], ancestors: frozenset[Path]
) -> Iterator[tuple[str, ...]]:
    real = folder.resolve()
    if real in ancestors:  # A link that loops.
        return
    try:
        entries = list(os.scandir(folder))
    except OSError as error:
        raise InputError(f"cannot list {folder}: {error.strerror}.") from None
    for entry in entries:
        if entry.name.startswith(".") or entry.name in _THUMBNAIL_FOLDERS:
            continue
        if entry.is_dir():
            yield from _walk(Path(entry.path), (*parts, entry.name), ancestors | {real})
        elif is_image_name(entry.name):
            yield (*parts, entry.name)

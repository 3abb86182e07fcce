"""Folders of images, flat or with a sub-folder a class."""

import os
from collections.abc import Iterator
from pathlib import Path

from PIL import Image

from sfda_engine.data.images import Images
from sfda_engine.data.suffixes import is_image_name
from sfda_engine.errors import InputError, some

_THUMBNAIL_FOLDERS = ("__MACOSX", "@eaDir")
_COMPANIONS = (
    *(".txt", ".md", ".csv", ".tsv", ".json", ".jsonl", ".xml", ".xmp", ".yaml", ".yml", ".toml"),
    *(".db", ".ini", ".log", ".html", ".py", ".ipynb", ".aae", ".cache", "readme", "license"),
)
"""Files that often lie beside images, and that nobody takes for one."""
_FORMATS = ("JPEG", "PNG", "TIFF", "WEBP", "BMP", "GIF", "PPM", "JPEG2000")
"""Those that a file's first bytes show for certain."""


def read_folder(folder: Path) -> Images:
    passed_over: dict[str, str] = {}
    found = sorted(_walk(folder, (), (), passed_over))
    if not found:
        others = f", only {some(passed_over)}" if passed_over else ""
        raise InputError(f"{folder} holds no images{others}.")
    # A level such as `images/`, which holds all the others, names no class.
    level = 0
    while all(len(parts) > level + 2 and parts[level] == found[0][level] for parts in found):
        level += 1
    labels = [parts[level] if len(parts) > level + 1 else None for parts in found]
    names = ["/".join(parts) for parts in found]
    files = [folder / name for name in names]
    skipped = dict(sorted(passed_over.items()))
    return Images(str(folder), names, files.__getitem__, labels, False, files, skipped)


def _walk(
    folder: Path, parts: tuple[str, ...], above: tuple[Path, ...], passed_over: dict[str, str]
) -> Iterator[tuple[str, ...]]:
    real = folder.resolve()
    if any(each.is_relative_to(real) for each in above):
        passed_over["/".join(parts)] = "a link that loops"
        return
    try:
        entries = list(os.scandir(folder))
    except OSError as error:
        raise InputError(f"cannot list {folder}: {error.strerror}.") from None
    for entry in entries:
        if entry.name.startswith(".") or entry.name in _THUMBNAIL_FOLDERS:
            continue
        place = (*parts, entry.name)
        if entry.is_symlink() and not Path(entry).exists() and not is_image_name(entry.name):
            passed_over["/".join(place)] = "a link that loops, or leads nowhere"
        elif os.path.isdir(entry) if entry.is_symlink() else entry.is_dir():  # noqa: PTH112
            yield from _walk(Path(entry), place, (*above, real), passed_over)
        elif is_image_name(entry.name):
            yield place
        elif not entry.name.lower().endswith(_COMPANIONS):
            if entry.is_file() and _holds_an_image(Path(entry)):
                yield place
            else:
                passed_over["/".join(place)] = "not an image that Pillow can read"


def _holds_an_image(path: Path) -> bool:
    try:
        with Image.open(path, formats=_FORMATS):
            return True
    except OSError, ValueError, Image.DecompressionBombError:
        return False

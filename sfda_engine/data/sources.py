"""Telling what kind of image set the user gave."""

import os
import re
from dataclasses import replace
from pathlib import Path

from torch.utils.data import Dataset

from sfda_engine.data.arrays import read_dataset, read_npz
from sfda_engine.data.folders import read_folder
from sfda_engine.data.images import Images
from sfda_engine.data.lists import read_entries, read_list
from sfda_engine.data.suffixes import is_image_name
from sfda_engine.errors import InputError
from sfda_engine.files import PathLike, read_text

ImageSource = str | os.PathLike[str] | Dataset


def open_images(
    source: ImageSource, data_root: PathLike | None = None, usual_split: str = "test"
) -> Images:
    """List a folder, a list or table, an npz file or `FILE.npz:SPLIT`, one image or a `Dataset`."""
    if not isinstance(source, str | os.PathLike):
        return read_dataset(source)
    path = Path(source).expanduser()
    if path.is_dir():
        return _with_metadata(read_folder(path), path)
    npz = re.fullmatch(r"(.*\.npz)(?::(\w+))?", str(path), re.IGNORECASE)
    if not (Path(npz[1]) if npz else path).exists():
        raise InputError(f"there is no folder or file {path}.")
    if npz:
        return read_npz(Path(npz[1]), npz[2], usual_split)
    if is_image_name(path.name):
        return Images(str(path), [path.name], [path].__getitem__, [None], files=[path])
    return read_list(path, Path(data_root).expanduser() if data_root else None)


def _with_metadata(images: Images, folder: Path) -> Images:
    """Hugging Face's layout: a table with a `file_name` column labels the folder's images."""
    for path in (folder / "metadata.jsonl", folder / "metadata.csv"):
        if path.is_file() and "file_name" in read_text(path).lstrip().partition("\n")[0]:
            given = {
                name.replace("\\", "/").removeprefix("./"): x for name, x in read_entries(path)
            }
            if any(given.values()):
                labels = [given.get(name) or None for name in images.names]
                return replace(images, labels=labels, numbered=True)
    return images

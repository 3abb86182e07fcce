"""Telling what kind of image set the user gave."""

import os
from pathlib import Path

from torch.utils.data import Dataset

from sfda_engine.data.arrays import read_dataset, read_npz
from sfda_engine.data.folders import read_folder
from sfda_engine.data.images import Images, is_image_name
from sfda_engine.data.lists import read_list
from sfda_engine.errors import InputError

ImageSource = str | os.PathLike[str] | Dataset


def open_images(source: ImageSource, data_root: str | os.PathLike[str] | None = None) -> Images:
    """List a folder, a list or CSV file, an npz file, one image or a `Dataset`."""
    if not isinstance(source, str | os.PathLike):
        return read_dataset(source)
    path = Path(source).expanduser()
    if path.is_dir():
        return read_folder(path)
    if not path.exists():
        raise InputError(f"there is no folder or file {path}.")
    if path.suffix.lower() == ".npz":
        return read_npz(path)
    if is_image_name(path.name):
        return Images(str(path), [path.name], [path].__getitem__, [None], files=[path])
    return read_list(path, Path(data_root).expanduser() if data_root else None)

"""Images that are already in memory: npz files and torch datasets."""

from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
from PIL import Image

from sfda_engine.data.images import Images, Picture
from sfda_engine.errors import InputError, some


def read_npz(path: Path) -> Images:
    try:
        with np.load(path) as file:
            if "images" not in file:
                raise InputError(f"{path} has no array `images`, only {some(file)}.")
            images = file["images"]
            labels = file.get("labels")
    except (OSError, ValueError, EOFError, BadZipFile) as error:
        raise InputError(f"cannot read {path} as an npz file: {error}") from None
    return from_arrays(str(path), images, labels, [path])


def from_arrays(
    origin: str, images: np.ndarray, labels: np.ndarray | None, files: list[Path]
) -> Images:
    if images.ndim not in (3, 4) or not len(images):
        raise InputError(f"{origin}: `images` is {images.shape}, not (count, height, width[, 3]).")
    if labels is not None and labels.size != len(images):
        raise InputError(f"{origin} has {len(images)} images, but `labels` is {labels.shape}.")
    pixels = _as_pixels(images, origin)
    written = [None] * len(images) if labels is None else labels.ravel().astype(str).tolist()
    names = [str(row) for row in range(len(images))]
    return Images(origin, names, pixels.__getitem__, written, files=files)


def read_dataset(dataset: Any) -> Images:
    """A map-style dataset of images, or of (image, label) pairs."""
    origin = f"the {type(dataset).__name__}"
    if not hasattr(dataset, "__getitem__") or not hasattr(dataset, "__len__") or not len(dataset):
        raise InputError(f"{origin} must have a length above 0, and give images by index.")
    rows = range(len(dataset))

    def get(row: int) -> Picture:
        item = dataset[row]
        image = item[0] if isinstance(item, tuple | list) else item
        if isinstance(image, Image.Image | Path):
            return image
        return _as_pixels(np.asarray(image)[None], origin)[0]

    if not all(np.array_equal(np.asarray(get(row)), np.asarray(get(row))) for row in rows[:8]):
        raise InputError(f"{origin} gives other pixels each time. Remove its random transforms.")
    labels: list[str | None] = [None] * len(rows)
    classes = getattr(dataset, "classes", None)
    if isinstance(dataset[0], tuple | list) and len(dataset[0]) > 1:
        given = dataset.targets if hasattr(dataset, "targets") else (dataset[i][1] for i in rows)
        values = [np.asarray(label).item() for label in given]
        names = {-1: None, **dict(enumerate(map(str, classes)))} if classes else {}
        labels = [names.get(value, str(value)) for value in values]
    return Images(origin, [str(row) for row in rows], get, labels, numbered=not classes)


def _as_pixels(images: np.ndarray, origin: str) -> np.ndarray:
    """A stack of images as uint8 (count, height, width, channels)."""
    if images.ndim == 3:
        images = images[..., None]
    elif images.ndim == 4 and images.shape[3] > 4 and images.shape[1] in (1, 3):
        images = images.transpose(0, 2, 3, 1)
    if images.ndim != 4 or images.shape[3] not in (1, 3, 4):
        raise InputError(f"{origin}: an image of shape {images.shape[1:]} is not grey or RGB.")
    if images.dtype == np.uint8:
        return images
    top = 1 if images.dtype.kind in "fb" else 65535 if images.dtype == np.uint16 else 255
    if images.dtype.kind not in "fbiu" or not 0 <= images.min() <= images.max() <= top:
        raise InputError(
            f"{origin}: give pixels as uint8, or as floats from 0 to 1, and not normalised. "
            "--mean and --std set the normalisation."
        )
    return (images * np.float32(255 / top)).round().astype(np.uint8)

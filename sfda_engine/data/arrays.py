"""Images that are already in memory: npz files and torch datasets."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
from PIL import Image

from sfda_engine.data.images import Images, Picture
from sfda_engine.errors import InputError, some, unknown

_IMAGE_KEYS = ("images", "image", "img", "imgs", "pixel_values", "x", "X")
_LABEL_KEYS = ("labels", "label", "targets", "target", "class", "y", "Y")
_SPLITS = ("train", "val", "test")
_CHECKED_FOR_RANDOMNESS = 8


def read_npz(path: Path, split: str | None, usual_split: str) -> Images:
    """A file may hold several splits, as MedMNIST's `train_images` and Keras's `x_train`."""

    def key(names: tuple[str, ...], part: str) -> str | None:
        spellings = (k for n in names for k in ([f"{part}_{n}", f"{n}_{part}"] if part else [n]))
        return next((each for each in spellings if each in file), None)

    try:
        with np.load(path) as file:
            held = [part for part in ("", *_SPLITS) if key(_IMAGE_KEYS, part)]
            if not held:
                raise InputError(f"{path} has no array `images`, only {some(file)}.")
            part = split or (held[0] if len(held) == 1 or not held[0] else usual_split)
            if part not in held:
                choices = [f"{path.name}:{each}" for each in held if each]
                raise unknown("split", f"{path.name}:{part}", choices)
            images, labels = file[key(_IMAGE_KEYS, part)], file.get(key(_LABEL_KEYS, part) or "")
    except (OSError, ValueError, EOFError, BadZipFile) as error:
        raise InputError(f"cannot read {path} as an npz file: {error}") from None
    return from_arrays(f"{path}:{part}" if part else str(path), images, labels, path, part)


def from_arrays(
    origin: str,
    images: np.ndarray,
    labels: np.ndarray | None,
    file: Path | None = None,
    split: str = "",
) -> Images:
    if images.ndim not in (3, 4) or not len(images):
        raise InputError(f"{origin}: `images` is {images.shape}, not (count, height, width[, 3]).")
    if labels is not None and labels.size != len(images):
        rows = labels.ndim == 2 and len(labels) == len(images) and np.isin(labels, (0, 1)).all()
        if not rows or labels.sum(axis=1).max() > 1:
            raise InputError(
                f"{origin} has {len(images)} images, but `labels` is {labels.shape}, and is not "
                "one-hot. An image has one class."
            )
        labels = np.where(labels.any(axis=1), labels.argmax(axis=1), -1)
    pixels = _as_pixels(images, origin)
    written = [None] * len(images) if labels is None else labels.ravel().astype(str).tolist()
    names = [f"{split}/{row}" if split else str(row) for row in range(len(images))]
    return Images(
        origin, names, pixels.__getitem__, written, files=[file] * len(names) if file else []
    )


def read_dataset(dataset: Any) -> Images:
    """A map-style dataset of images, of dicts, or of tuples that start with an image."""
    origin = f"the {type(dataset).__name__}"
    if not hasattr(dataset, "__getitem__") or not hasattr(dataset, "__len__") or not len(dataset):
        raise InputError(f"{origin} must have a length above 0, and give images by index.")
    rows = range(len(dataset))

    def get(row: int) -> Picture:
        item = dataset[row]
        image = item[0] if isinstance(item, tuple | list) else item
        if isinstance(image, Mapping) and (image := _first_of(image, _IMAGE_KEYS)) is None:
            raise InputError(f"{origin} gives dicts with no `image`, only {some(item)}.")
        if isinstance(image, Image.Image | Path | str):
            return Path(image) if isinstance(image, str) else image
        return _as_pixels(np.asarray(image)[None], origin)[0]

    checked = rows[:_CHECKED_FOR_RANDOMNESS]
    if not all(np.array_equal(np.asarray(get(row)), np.asarray(get(row))) for row in checked):
        raise InputError(f"{origin} gives other pixels each time. Remove its random transforms.")
    labels: list[str | None] = [None] * len(rows)
    # Hugging Face's datasets keep the names with the column.
    column = _first_of(getattr(dataset, "features", None), _LABEL_KEYS)
    classes = getattr(dataset, "classes", None) or getattr(column, "names", None)
    if any(_label_of(dataset[row]) is not None for row in checked):
        targets = getattr(dataset, "targets", None)
        values = [
            _label_of(dataset[row] if targets is None else (None, targets[row])) for row in rows
        ]
        names = {-1: None, **dict(enumerate(map(str, classes)))} if classes else {}
        labels = [None if value is None else names.get(value, str(value)) for value in values]
    return Images(origin, [str(row) for row in rows], get, labels, numbered=not classes)


def _first_of(item: Any, keys: tuple[str, ...]) -> Any:
    return (
        next((item[key] for key in keys if key in item), None)
        if isinstance(item, Mapping)
        else None
    )


def _label_of(item: Any) -> Any:
    """One number or name. What else stands beside an image is metadata."""
    label = (
        item[1]
        if isinstance(item, tuple | list) and len(item) > 1
        else _first_of(item, _LABEL_KEYS)
    )
    label = _first_of(label, _LABEL_KEYS) if isinstance(label, Mapping) else label
    if hasattr(label, "shape") and np.prod(label.shape) == 1:
        return label.item()
    return label if isinstance(label, int | float | str) else None


def _as_pixels(images: np.ndarray, origin: str) -> np.ndarray:
    """A stack of images as whole numbers, (count, height, width, channels)."""
    if images.ndim == 3:
        images = images[..., None]
    elif images.ndim == 4 and images.shape[3] > 4 and images.shape[1] in (1, 3):
        images = images.transpose(0, 2, 3, 1)
    if images.ndim != 4 or images.shape[3] not in (1, 3, 4):
        raise InputError(f"{origin}: an image of shape {images.shape[1:]} is not grey or RGB.")
    if images.dtype.kind in "iu":
        return images
    if images.dtype.kind not in "fb" or not 0 <= images.min() <= images.max() <= 1:
        raise InputError(
            f"{origin}: give pixels as whole numbers, or as floats from 0 to 1, and not "
            "normalised. --mean and --std set the normalisation."
        )
    return (images * np.float32(255)).round().astype(np.uint8)

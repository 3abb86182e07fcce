"""Class names, and matching a set's labels to them."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from sfda_engine.data.images import Images
from sfda_engine.errors import InputError, some
from sfda_engine.files import read_text

UNKNOWN = "unknown"
"""The open-set label. Its index is one past the model's last class."""
NO_LABEL = -1

_WHOLE_NUMBER = re.compile(r"(-?\d+)(\.0*)?")


def canonical(name: str) -> str:
    """macOS spells accents in file names differently from a text editor."""
    return unicodedata.normalize("NFC", name.strip())


def read_classes(given: str | Sequence[str], origin: str = "the class list") -> list[str]:
    """Names in output order, from a file with one a line, or from a list."""
    origin = given if isinstance(given, str) else origin
    lines = read_text(Path(given)).split("\n") if isinstance(given, str) else given
    names = [canonical(line) for line in lines if line.strip()]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(f"{origin} names {some(repeated)} more than once.")
    if len(names) < 2:
        raise InputError(f"{origin} must name two classes or more, one a line.")
    return names


def classes_of(images: Images) -> list[str]:
    """The classes of a labelled set: by number if it numbers them, or else in natural order."""
    labels = {canonical(label) for label in images.labels if label}
    if len(labels) < 2:
        raise InputError(
            f"{images.origin} has {len(labels)} classes, and training needs two or more. "
            "Give a folder with a sub-folder a class, or a list of `path label` lines."
        )
    if numbers := _numbers(images):
        folders = _folder_names(images)
        return [folders.get(k, str(numbers[k])) for k in sorted(numbers, key=numbers.__getitem__)]
    return sorted(labels, key=lambda name: (_natural(name), name))


def match_labels(images: Images, classes: Sequence[str], open_set: bool = False) -> Tensor | None:
    """(n,) class indices, `NO_LABEL` where an image has none; None if the set is unlabelled."""
    index = {canonical(name): position for position, name in enumerate(classes)}
    labels = {label for label in images.labels if label}
    numbers, folders = _numbers(images), _folder_names(images)
    by_name = all(str(number) in index for number in numbers.values())
    if numbers and not by_name and not all(name.isdecimal() for name in index):
        if any(name in index and not name.isdigit() for name in folders.values()):
            found = {label: index.get(name) for label, name in folders.items()}
        else:
            found = {k: n if n < len(classes) else None for k, n in numbers.items()}
    else:
        found = {k: index.get(str(numbers[k]) if numbers else canonical(k)) for k in labels}
    if images.numbered and "-1" not in index:
        found.pop("-1", None)  # The usual mark of an unlabelled row.
    strangers = sorted(label for label, position in found.items() if position is None)
    if not found or (len(strangers) == len(found) and not numbers):
        return None
    if strangers and not open_set:
        raise InputError(
            f"{images.origin} has classes that the model lacks: "
            f"{some(folders.get(label, label) for label in strangers)}. The model's are "
            f"{some(classes)}. Rename or remove them, or add --open-set if they are new classes."
        )
    known = {label: len(classes) if at is None else at for label, at in found.items()}
    return torch.tensor([known.get(label or "", NO_LABEL) for label in images.labels])


def _numbers(images: Images) -> dict[str, int]:
    """Each label's number, if the set labels by number."""
    matches = {label: _WHOLE_NUMBER.fullmatch(label) for label in set(images.labels) if label}
    if not images.numbered or not all(matches.values()):
        return {}
    return {label: int(m[1]) for label, m in matches.items() if m and int(m[1]) >= 0}


def _folder_names(images: Images) -> dict[str, str]:
    """Each label's folder, if labels and folders pair off. A name outlives a list's numbering."""
    pairs = {
        (label, name.rpartition("/")[0].rpartition("/")[2])
        for label, name in zip(images.labels, images.names, strict=True)
        if label
    }
    folders = {label: canonical(folder) for label, folder in pairs if folder}
    return folders if len(set(folders.values())) == len(pairs) else {}


def _natural(name: str) -> list[str | int]:
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", name))]

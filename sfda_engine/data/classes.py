"""Matching a set's labels to a model's classes."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from difflib import get_close_matches

import torch
from torch import Tensor

from sfda_engine.data.images import Images
from sfda_engine.errors import InputError, some

UNKNOWN = "unknown"
"""The open-set label. Its index is one past the model's last class."""
NO_LABEL = -1

_WHOLE_NUMBER = re.compile(r"(-?\d+)([.,]0*)?")
_MISSING = re.compile(r"NA|<NA>|#?N/A|n/a|nan|NaN|null|NULL|\?|-|-1([.,]0*)?")
"""How tables mark an image that has no label."""
_SPLIT = re.compile(
    r"(?:.*[_-])?(train(ing)?|val(id(ation)?)?|test(ing)?|dev|eval)([_\d-].*)?", re.I
)


def canonical(name: str) -> str:
    """macOS spells accents in file names differently from a text editor."""
    return unicodedata.normalize("NFC", name.strip())


def natural_order(name: str) -> list[str | int]:
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", name))]


def class_finder(classes: Sequence[str]) -> Callable[[str], int | None]:
    """From a name to its index. Case, `_` for a space and leading zeros count only where they
    tell two classes apart."""
    exact = {canonical(name): position for position, name in enumerate(classes)}
    counts = Counter(map(_loose, exact))
    loose = {_loose(name): at for name, at in exact.items() if counts[_loose(name)] == 1}
    return lambda name: exact.get(canonical(name), loose.get(_loose(name)))


def _loose(name: str) -> str:
    number = _WHOLE_NUMBER.fullmatch(name := canonical(name))
    return str(int(number[1])) if number else " ".join(name.casefold().replace("_", " ").split())


def classes_of(images: Images) -> list[str]:
    """The classes of a labelled set: by number if it numbers them, or else in natural order."""
    images = _without_missing(images, lambda _: None)
    _refuse_splits(images)
    labels = {canonical(label) for label in images.labels if label}
    if len(labels) < 2:
        raise InputError(
            f"{images.origin} has {len(labels)} classes, and training needs two or more. "
            "Give a folder with a sub-folder a class, or a list of `path label` lines."
        )
    if numbers := _numbers(images):
        folders = _folder_names(images)
        ordered = sorted(numbers, key=numbers.__getitem__)
        return list(dict.fromkeys(folders.get(label, str(numbers[label])) for label in ordered))
    return sorted(labels, key=lambda name: (natural_order(name), name))


def _refuse_splits(images: Images) -> None:
    """Top folders that are splits or sites, and not classes: by their names, or by holding the same
    sub-folders."""
    if images.numbered:
        return
    inner: dict[str, set[str]] = defaultdict(set)
    for label, folder in zip(images.labels, _parents(images), strict=True):
        if label:
            inner[label] |= {folder} - {label}
    splits = [label for label in inner if _SPLIT.fullmatch(label)]
    shared = Counter(folder for each in inner.values() for folder in each)
    mirrored = sum(count > max(1, len(inner) / 2) for count in shared.values()) > max(
        1, len(shared) / 2
    )
    if mirrored or 2 * len(splits) > max(2, len(inner)):
        best = next((label for label in splits if "train" in label.lower()), min(inner))
        path = next(
            n for n, label in zip(images.names, images.labels, strict=True) if label == best
        )
        raise InputError(
            f"the folders {some(inner)} in {images.origin} look like splits or sites, not classes. "
            f"Give the one to use, such as {images.origin}/{path.partition(best)[0]}{best}, or "
            "name the classes with --classes."
        )


def match_labels(images: Images, classes: Sequence[str], open_set: bool = False) -> Tensor | None:
    """(n,) class indices, `NO_LABEL` where an image has none; None if the set is unlabelled."""
    if images.parts:
        parts = [(part, match_labels(part, classes, open_set)) for part in images.parts]
        each = [torch.full((len(part),), NO_LABEL) if own is None else own for part, own in parts]
        return torch.cat(each) if any(own is not None for _, own in parts) else None
    find = class_finder(classes)
    images = _without_missing(images, find)
    labels = {label for label in images.labels if label}
    if not images.numbered and all(find(label) is None for label in labels):
        # The classes may lie deeper, under splits or sites. Dates there are no class numbers.
        deeper = _parents(images)
        if any(find(name) is not None and not name.isdecimal() for name in set(deeper)) or (
            labels and all(map(_SPLIT.fullmatch, labels))
        ):
            pairs = zip(deeper, images.labels, strict=True)
            images = replace(images, labels=[None if x == top else x for x, top in pairs])
            labels = {label for label in images.labels if label}
    numbers, folders = _numbers(images), _folder_names(images)
    found, shown = {label: find(label) for label in labels}, {label: label for label in labels}
    if numbers and None in found.values() and not all(name.isdecimal() for name in classes):
        if any(find(name) is not None and not name.isdigit() for name in folders.values()):
            found, shown = {label: find(name) for label, name in folders.items()}, folders
        else:
            found = {k: n if n < len(classes) else None for k, n in numbers.items()}
    strangers = sorted(shown[label] for label, position in found.items() if position is None)
    if not found or (len(strangers) == len(found) and not numbers):
        return None
    if strangers and not open_set:
        close = get_close_matches(strangers[0], classes, 1) if not numbers else []
        raise InputError(
            f"{images.origin} has classes that the model lacks: {some(strangers)}. "
            f"{''.join(f'Did you mean {name!r}? ' for name in close)}The model's are "
            f"{some(classes)}. Rename or remove them, or add --open-set if they are new classes."
        )
    known = {label: len(classes) if at is None else at for label, at in found.items()}
    return torch.tensor([known.get(label or "", NO_LABEL) for label in images.labels])


def _without_missing(images: Images, find: Callable[[str], int | None]) -> Images:
    """A folder's name is never such a mark, and nor is a class's."""
    marks = {x for x in set(images.labels) if x and _MISSING.fullmatch(x) and find(x) is None}
    if not (marks and images.numbered):
        return images
    return replace(images, labels=[None if label in marks else label for label in images.labels])


def _numbers(images: Images) -> dict[str, int]:
    """Each label's number, if the set labels by number."""
    matches = {label: _WHOLE_NUMBER.fullmatch(label) for label in set(images.labels) if label}
    if not images.numbered or not all(m and int(m[1]) >= 0 for m in matches.values()):
        return {}
    return {label: int(match[1]) for label, match in matches.items() if match}


def _parents(images: Images) -> list[str]:
    return [name.rpartition("/")[0].rpartition("/")[2] for name in images.names]


def _folder_names(images: Images) -> dict[str, str]:
    """Each label's folder, if labels and folders pair off. A name outlives a list's numbering."""
    pairs = {pair for pair in zip(images.labels, _parents(images), strict=True) if pair[0]}
    folders = {label: canonical(folder) for label, folder in pairs if label and folder}
    return folders if len(set(folders.values())) == len(pairs) else {}

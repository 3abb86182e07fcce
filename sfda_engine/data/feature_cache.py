"""Frozen backbones' features, kept between runs."""

import contextlib
import hashlib
import json
import os
from dataclasses import dataclass
from pathlib import Path

import safetensors.torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from sfda_engine.files import cache_folder, write_atomically

CAP_BYTES = 2 * 2**30
_VERSION = "2"  # Raise it when decoding changes any pixel, or an entry its fields.
_TENSORS = ("features", "digests", "contrasts")


@dataclass(frozen=True)
class Entry:
    """(n, width) features, (n,) digests and contrasts of the pixels, and the unreadable rows."""

    features: Tensor
    digests: Tensor
    contrasts: Tensor
    skipped: dict[int, str]


def _path(key: tuple[str, ...]) -> Path:
    name = hashlib.sha256("\n".join((_VERSION, *key)).encode()).hexdigest()
    return cache_folder() / f"{name}.features"


def holds(key: tuple[str, ...]) -> bool:
    with contextlib.suppress(OSError):
        return _path(key).exists()
    return False


def load(key: tuple[str, ...]) -> Entry | None:
    try:
        path = _path(key)
        with safe_open(path, "pt") as file:
            skipped = dict(json.loads(file.metadata()["skipped"]))
            entry = Entry(skipped=skipped, **{name: file.get_tensor(name) for name in _TENSORS})
        os.utime(path)
    except (OSError, SafetensorError):
        return None
    return entry


def save(key: tuple[str, ...], entry: Entry) -> None:
    """Keep an entry, dropping the least recently used. A cache that fails stops no run."""
    if entry.features.nbytes > CAP_BYTES // 4:
        return
    tensors = {name: getattr(entry, name) for name in _TENSORS}
    metadata = {"skipped": json.dumps(list(entry.skipped.items()))}
    with contextlib.suppress(OSError):
        write_atomically(_path(key), safetensors.torch.save(tensors, metadata))
        room = CAP_BYTES
        for path in sorted(cache_folder().glob("*.features"), key=os.path.getmtime, reverse=True):
            room -= path.stat().st_size
            if room < 0:
                path.unlink()

"""Frozen backbones' features, kept between runs for each image file.

A run adds one file, with the images that it had to compute. Later runs gather theirs from any.
"""

import contextlib
import hashlib
import os
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from sfda_engine.files import cache_folder, write_atomically

CAP_BYTES = 2 * 2**30
_VERSION = "3"  # Raise it when decoding changes any pixel, or a file its tensors.

Columns = dict[str, Tensor]
"""Tensors with a row for each image."""


def checksum(tensors: Mapping[str, Tensor]) -> str:
    """Against damage, which safetensors does not notice."""
    total = 0
    for _, value in sorted(tensors.items()):
        total = zlib.crc32(value.reshape(-1).view(torch.uint8).numpy().data, total)
    return f"{total:08x}"


def _digest(text: bytes) -> str:
    return hashlib.sha256(_VERSION.encode() + text).hexdigest()[:32]


def _matches(key: str, stamps: Tensor) -> Iterator[tuple[Path, Tensor, Tensor]]:
    """Each file that has some of the images, their rows in `stamps`, and their rows in it."""
    paths: list[Path] = []
    with contextlib.suppress(OSError):
        paths = sorted(cache_folder().glob(f"{_digest(key.encode())}-*.features"))
    for path in paths:
        try:
            with safe_open(path, "pt") as file:
                held, order = file.get_tensor("stamps").sort()
        except OSError, SafetensorError:
            continue
        places = torch.searchsorted(held, stamps).clamp_max(len(held) - 1)
        if len(rows := (held[places] == stamps).nonzero()[:, 0]):
            yield path, rows, order[places[rows]]


def count(key: str, stamps: Tensor) -> int:
    """How many of these images have features under `key`."""
    return len({row for _, rows, _ in _matches(key, stamps) for row in rows.tolist()})


def load(key: str, stamps: Tensor) -> Iterator[tuple[Tensor, Columns]]:
    """Rows of `stamps`, and what was saved for them. A damaged file is removed."""
    for path, rows, places in _matches(key, stamps):
        with contextlib.suppress(OSError, SafetensorError):
            with safe_open(path, "pt") as file:
                expected = (file.metadata() or {}).get("checksum")
            columns = safetensors.torch.load_file(path)
            if expected != checksum(columns) or not {"features", "stamps"} <= columns.keys():
                path.unlink()
                continue
            os.utime(path)
            yield rows, {name: value[places] for name, value in columns.items() if name != "stamps"}


def save(key: str, stamps: Tensor, columns: Columns) -> None:
    """Keep these, dropping the least recently used. A cache that fails stops no run."""
    if columns["features"].nbytes > CAP_BYTES // 4:
        return
    tensors = {"stamps": stamps, **columns}
    name = f"{_digest(key.encode())}-{_digest(stamps.numpy().tobytes())}.features"
    with contextlib.suppress(OSError):
        content = safetensors.torch.save(tensors, {"checksum": checksum(tensors)})
        write_atomically(cache_folder() / name, content)
        room = CAP_BYTES
        for path in sorted(cache_folder().glob("*.features"), key=os.path.getmtime, reverse=True):
            room -= path.stat().st_size
            if room < 0:
                path.unlink()

"""Decoded images, in memory up to a bound and on disk past it."""

import math
import shutil
import tempfile
import threading
import weakref

import torch
from torch import Tensor

from sfda_engine.errors import InputError
from sfda_engine.files import cache_folder

MEMORY_BYTES = 2**30


class PixelStore:
    def __init__(self, count: int, shape: tuple[int, ...]) -> None:
        self._shape = shape
        self._row_bytes = math.prod(shape)
        held = min(count, MEMORY_BYTES // self._row_bytes)
        self._memory = torch.empty((held, *shape), dtype=torch.uint8)
        self.spills = held < count
        self._reading = threading.Lock()
        if self.spills:
            folder, needed = cache_folder(), (count - held) * self._row_bytes
            if needed > shutil.disk_usage(folder).free:
                raise InputError(
                    f"the decoded images need {needed / 1e9:.1f} GB in {folder}, which has less. "
                    "Set SFDA_CACHE to a roomier folder, or use --depth head."
                )
            # Nameless, so it is private and goes even if the process is killed. It is read, not
            # mapped, so that its pages never count as ours.
            self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
            weakref.finalize(self, self._file.close)

    def put(self, rows: Tensor, pixels: Tensor) -> None:
        held = rows < len(self._memory)
        self._memory[rows[held]] = pixels[held]
        for row, image in zip(rows[~held].tolist(), pixels[~held].numpy(), strict=True):
            self._seek(row)
            self._file.write(image)

    def take(self, rows: Tensor) -> Tensor:
        if not self.spills:
            return self._memory.index_select(0, rows)
        pixels = torch.empty((len(rows), *self._shape), dtype=torch.uint8)
        for row, image in zip(rows.tolist(), pixels, strict=True):
            if row < len(self._memory):
                image.copy_(self._memory[row])
            else:
                with self._reading:
                    self._seek(row)
                    self._file.readinto(image.numpy().data)
        return pixels

    def _seek(self, row: int) -> None:
        self._file.seek((row - len(self._memory)) * self._row_bytes)

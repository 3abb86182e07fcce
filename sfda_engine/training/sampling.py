"""Which images make each batch.

Every draw follows from the seed and a place in the run, so a resumed run draws the same.
"""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from sfda_engine import ranks
from sfda_engine.hooks.stage import Stage, Stream


def derived_seed(*place: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(place).encode()).digest()[:4])


def generator(*place: object) -> torch.Generator:
    return torch.Generator().manual_seed(derived_seed(*place))


def seed_everything(*place: object) -> None:
    seed = derived_seed(*place)
    torch.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)


@contextmanager
def own_randomness() -> Iterator[None]:
    """Leave the caller's random generators as they were."""
    states = np.random.get_state(), random.getstate()
    try:
        with torch.random.fork_rng(range(ranks.gpus())):
            yield
    finally:
        np.random.set_state(states[0])
        random.setstate(states[1])


def batch_size(stage: Stage, stream: Stream) -> int:
    return max(2, round(stage.batch_size * stream.scale))


def batches_per_pass(count: int, size: int, full_batches: bool) -> int:
    """A last batch under a quarter of the size is dropped: its statistics are mostly noise."""
    whole, rest = divmod(count, size)
    return max(1, whole + (not full_batches and rest >= max(2, size / 4)))


def steps_per_epoch(stage: Stage, sizes: dict[str, int]) -> int:
    """`sizes` holds the number of images in each stream."""
    return stage.steps_per_epoch or max(
        batches_per_pass(sizes[name], batch_size(stage, stream), stream.full_batches)
        for name, stream in stage.streams.items()
    )


class Sampler:
    """Positions in a stream, reshuffled each time that it runs out."""

    def __init__(self, count: int, size: int, stream: Stream, *place: object) -> None:
        self._count, self._size, self._place, self._in_order = count, size, place, stream.in_order
        self._per_pass = batches_per_pass(count, size, stream.full_batches)
        self._copies = -(-size // count) if stream.full_batches or count == 1 else 1
        self._order: tuple[int, Tensor] | None = None

    def batch(self, step: int) -> Tensor:
        lap, index = divmod(step, self._per_pass)
        if self._in_order:
            end = self._count if index + 1 == self._per_pass else (index + 1) * self._size
            return torch.arange(index * self._size, end)
        if self._order is None or self._order[0] != lap:
            order = torch.randperm(self._count, generator=generator(*self._place, lap))
            self._order = lap, order.repeat(self._copies)
        return self._order[1][index * self._size : (index + 1) * self._size]

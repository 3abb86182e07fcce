"""Measuring steps as they run."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

_TRACED_STEPS = 8
"""Enough to show steady steps after the first, in a trace that a browser still opens."""


class Means:
    """Running means of named scalars. They stay on the device until they are read."""

    def __init__(self) -> None:
        self._sums: dict[str, tuple[Tensor, int]] = {}

    def add(self, values: Iterable[tuple[str, Tensor]]) -> None:
        for name, value in values:
            total, count = self._sums.get(name, (0, 0))
            self._sums[name] = total + torch.as_tensor(value).detach(), count + 1

    def read(self) -> dict[str, float]:
        return {name: float(total) / count for name, (total, count) in self._sums.items()}


@dataclass
class Profiler:
    """Given a `folder`, it writes a trace there of each stage's start and first steps."""

    folder: Path | None = None
    _profile: torch.profiler.profile | None = None

    @contextmanager
    def tracing(self, stage: str) -> Iterator[None]:
        if not self.folder:
            yield
            return
        path, action = str(self.folder / f"trace-{stage}.json"), torch.profiler.ProfilerAction
        actions = [action.RECORD] * _TRACED_STEPS + [action.RECORD_AND_SAVE]
        with torch.profiler.profile(
            schedule=lambda step: actions[step] if step < len(actions) else action.NONE,
            on_trace_ready=lambda profile: profile.export_chrome_trace(path),
        ) as self._profile:
            yield

    def step(self) -> None:
        if self._profile:
            self._profile.step()

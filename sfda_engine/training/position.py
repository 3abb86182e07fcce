"""How far a run has come."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor


@dataclass
class Position:
    """The loop's own part of what resumes.

    Attributes:
        stage: The running stage as `start_stage` left it, dumped; None between stages.
        modules: The last state of every extra module, by name.
        best: The best source model so far.
        source_ready: Whether the source model is trained, and has met any target.
        notes: The choices that the user was told of.
    """

    index: int = 0
    stage: dict[str, Any] | None = None
    epoch: int = 0
    optimizer: dict[str, list[Tensor]] = field(default_factory=dict)
    modules: dict[str, dict[str, Tensor]] = field(default_factory=dict)
    best: dict[str, Any] = field(default_factory=dict)
    source_ready: bool = False
    finished: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def next_stage(self) -> None:
        self.index, self.stage, self.epoch, self.optimizer = self.index + 1, None, 0, {}

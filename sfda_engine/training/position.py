"""How far a run has come, and the verdict that follows from it."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor


@dataclass
class Position:
    """With the network and the plugins' state, this is all that resumes.

    Attributes:
        stage: The running stage as `start_stage` left it, dumped; None between stages.
        modules: The last state of every extra module, by name.
        best: The best source model so far.
        reference: What the guard remembers of the source model; None until that is ready.
        narrow: Whether the target is nearly one class, so that its statistics must not be used.
        healthy: The weights to fall back on, and `healthy_at`, when they were taken.
        ailment: What the guard finds wrong with the present weights.
        jolt: How far the first steps of any stage have moved the weights.
        notes: The choices that the user was told of.
    """

    index: int = 0
    stage: dict[str, Any] | None = None
    epoch: int = 0
    optimizer: dict[str, list[Tensor]] = field(default_factory=dict)
    modules: dict[str, dict[str, Tensor]] = field(default_factory=dict)
    best: dict[str, Any] = field(default_factory=dict)
    reference: dict[str, Tensor] | None = None
    class_prior: Tensor | None = None
    narrow: bool = False
    healthy: dict[str, Tensor] = field(default_factory=dict)
    healthy_at: str | None = None
    ailment: str | None = None
    jolt: float = 0.0
    finished: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def next_stage(self) -> None:
        self.index, self.stage, self.epoch, self.optimizer = self.index + 1, None, 0, {}

    def verdict(self) -> tuple[str, str]:
        """The verdict and its reason."""
        if self.ailment:
            kept = f"the model of {self.healthy_at}" if self.healthy_at else "the source model"
            reason = f"{self.ailment}. Kept {kept}. A lower learning rate may help."
            return "stopped_early" if self.healthy_at else "kept_source", reason
        if self.healthy_at:
            return "adapted", " ".join([*self.notes, "The guard saw no collapse."])
        return "kept_source", " ".join([*self.notes, "Nothing was adapted."])

"""Acting on the guard's judgement: keeping the last healthy weights, and going back to them."""

from collections.abc import Sequence

from sfda_engine.model.network import Outputs
from sfda_engine.training import guard
from sfda_engine.training.optimizer import Parameter
from sfda_engine.training.passes import Passes
from sfda_engine.training.position import Position
from sfda_engine.training.stage import Stage


class Breakdown(Exception):
    """Training cannot usefully go on."""


def cover(position: Position, passes: Passes) -> None:
    """Add what is about to move, and has not moved before, to the weights to fall back on."""
    healthy = position.healthy
    healthy |= passes.copied_weights(lambda key: passes.may_move(key) and key not in healthy)


def examine(
    position: Position, passes: Passes, stage: Stage, target: Outputs, taught: bool
) -> guard.Health:
    """Judge an epoch by its eval pass, and keep its weights if they are healthy."""
    assert position.reference
    health = guard.judge(position.reference, target, position.jolt, position.narrow, taught)
    position.ailment = health.ailment
    if health.ailment is None:
        # A backbone that is frozen now may have moved since it was last healthy.
        healthy = position.healthy
        healthy |= passes.copied_weights(lambda key: passes.may_move(key) or key in healthy)
        position.healthy_at = f"epoch {position.epoch} of {stage.name}"
    return health


def restore(position: Position, passes: Passes, breakdown: Breakdown) -> None:
    position.ailment = f"Stopped: {breakdown}"
    passes.network.load_state_dict(position.healthy, strict=False)
    passes.use_features(False)


class JoltMeter:
    """Notes in the position how far a stage's first steps move the weights."""

    def __init__(self, position: Position, stage: Stage, parameters: Sequence[Parameter]) -> None:
        self._position, self._optimizer = position, stage.optimizer
        self._weights = [
            (each.value, each.value.detach().clone())
            for each in parameters
            if each.role == "weight" and each.part in ("backbone", "neck")
        ]

    def read(self) -> None:
        self._position.jolt = max(self._position.jolt, guard.jolt(self._weights, self._optimizer))

"""Keeping a run within `--budget`."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass

from sfda_engine import ranks
from sfda_engine.hooks.stage import Stage
from sfda_engine.training.estimate import Costs

_SECONDS_TO_CONCLUDE = 3


@dataclass(frozen=True)
class Budget:
    """`deadline` is on the clock of `time.time`, and infinite without a budget."""

    costs: Costs
    deadline: float = math.inf

    def affords(self, stage: Stage) -> bool:
        return self._share(stage, ()) >= 1

    def affords_labels(self, stage: Stage) -> bool:
        seconds = self.costs.pseudo_labels.get(stage.name, 0)
        return not seconds or ranks.from_leader(self._left(stage) > seconds)

    def fitted(self, stage: Stage, later: Sequence[Stage], spent: float = 0) -> Stage | None:
        """`stage`, shortened by as much as the `later` ones will be; None if no step fits.

        The seconds `spent` on deciding about it may have gone into its first labels.
        """
        share = self._share(stage, later, min(spent, self.costs.pseudo_labels.get(stage.name, 0)))
        if share >= 1:
            return stage
        if epochs := math.floor(stage.epochs * share):
            return stage.but(epochs=epochs)
        seconds = share * self.costs.stage(stage) - self.costs.labelling(stage)
        steps = ranks.from_leader(math.floor(seconds / self.costs.step(stage)))
        return stage.but(epochs=1, steps_per_epoch=steps) if steps > 0 else None

    def is_spent(self, stage: Stage) -> bool:
        """Whether only the time to finish is left, in spite of the estimates."""
        return self.deadline < math.inf and ranks.from_leader(self._left(stage) < 0)

    def _left(self, stage: Stage) -> float:
        return self.deadline - time.time() - _SECONDS_TO_CONCLUDE - self.costs.last_pass(stage)

    def _share(self, stage: Stage, later: Sequence[Stage], credit: float = 0) -> float:
        if self.deadline == math.inf:
            return math.inf
        needed = sum(map(self.costs.stage, [stage, *(s for s in later if not s.optional)]))
        return ranks.from_leader(max(0, self._left(stage) + credit) / needed)

"""A plugin file with the simplest of losses, to go beside a plugin that has none."""

from torch import Tensor

from sfda_engine import Manifest, Settings, Step, hookimpl


class Learner:
    def __init__(self, settings: Settings) -> None:
        pass

    @hookimpl
    def losses(self, step: Step) -> dict[str, Tensor]:
        return {"learner": step.pseudo_labels.cross_entropy(step.forward().logits)}


MANIFEST = Manifest(summary="Fits the pseudo-labels.", factory=Learner, terms=("learner",))

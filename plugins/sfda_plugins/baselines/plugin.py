from torch import Tensor

from sfda_engine import Settings, Setup, Stage, Step, hookimpl


class SourceOnly:
    def __init__(self, settings: Settings) -> None:
        pass

    @hookimpl
    def stages(self) -> list[Stage]:
        return []


class SelfTraining:
    def __init__(self, settings: Settings) -> None:
        pass

    @hookimpl
    def stages(self, setup: Setup) -> list[Stage]:
        return [setup.adapt_stage()]

    @hookimpl
    def losses(self, step: Step) -> dict[str, Tensor]:
        return {"pseudo_label": step.pseudo_labels.cross_entropy(step.forward().logits)}

from collections.abc import Sequence

from torch import Tensor

from sfda_engine import Context, Parameter, Settings, Setup, Stage, Step, hookimpl
from sfda_engine.functional import entropy


class Tent:
    def __init__(self, settings: Settings) -> None:
        pass

    @hookimpl
    def stages(self, setup: Setup) -> list[Stage]:
        stage = setup.adapt_stage(
            epochs=1,
            optimizer="adam",
            learning_rate=1e-3,
            backbone_rate=0.25,
            weight_decay=0,
            rate_decay=0,
            augment="none",
            trains=("backbone", "neck", "classifier"),
        )
        return [stage]

    @hookimpl
    def start_stage(self, context: Context) -> str | None:
        trained = any(parameter.role == "norm" for parameter in context.parameters())
        return None if trained else "there is no normalisation layer to train at this depth"

    @hookimpl
    def partition_parameters(self, parameters: Sequence[Parameter]) -> dict[str, bool]:
        return {parameter.name: parameter.role == "norm" for parameter in parameters}

    @hookimpl
    def losses(self, step: Step) -> dict[str, Tensor]:
        return {"entropy": entropy(step.forward().probabilities).mean()}

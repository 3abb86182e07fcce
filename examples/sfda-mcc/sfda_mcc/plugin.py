from torch import Tensor

from sfda_engine import Step, hookimpl
from sfda_engine.functional import entropy
from sfda_mcc import MccSettings


def class_confusion(logits: Tensor, temperature: float) -> Tensor:
    """The off-diagonal mass of the row-normalised class correlation of (batch, classes)."""
    probabilities = (logits / temperature).softmax(dim=1)
    certainty = 1 + (-entropy(probabilities.detach())).exp()
    correlation = (probabilities * certainty[:, None]).T @ probabilities
    return 1 - (correlation.diagonal() / correlation.sum(dim=1).clamp_min(1e-12)).mean()


class Mcc:
    def __init__(self, settings: MccSettings) -> None:
        self.settings = settings

    @hookimpl
    def losses(self, step: Step) -> dict[str, Tensor]:
        loss = class_confusion(step.forward().logits, self.settings.temperature)
        return {"confusion": self.settings.weight * loss}

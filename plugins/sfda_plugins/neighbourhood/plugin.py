from typing import Any

from torch import Tensor
from torch.nn import functional as F

from sfda_engine import Context, Setup, Stage, Step, hookimpl
from sfda_engine.functional import diversity_loss, nearest_rows
from sfda_plugins.neighbourhood import AadSettings, NrcSettings, maths


class _Banked:
    """Banks of the whole target's unit-length `features` and softmax `scores`."""

    def __init__(self) -> None:
        self.banks: dict[str, Any] = {}

    @hookimpl
    def state(self) -> dict[str, Any]:
        return self.banks

    @hookimpl
    def stages(self, setup: Setup) -> list[Stage]:
        # The papers' rate of 1e-3 comes with 50 epochs of the whole network.
        rate = 1e-2 if setup.depth == "head" or setup.small_backbone else 1e-3
        trains = ("backbone", "neck", "classifier")
        return [
            setup.adapt_stage(learning_rate=rate, rate_decay=0, weight_decay=5e-4, trains=trains)
        ]

    @hookimpl
    def start_stage(self, context: Context) -> None:
        self.banks["features"] = F.normalize(context.target.features, dim=1)
        self.banks["scores"] = context.target.probabilities.clone()

    def _refresh(self, step: Step) -> tuple[Tensor, Tensor]:
        """Overwrite the batch's rows. Returns those, and their live probabilities."""
        rows, outputs = step.batch().rows, step.forward()
        self.banks["features"][rows] = F.normalize(outputs.features.detach(), dim=1)
        self.banks["scores"][rows] = outputs.probabilities.detach()
        return rows, outputs.probabilities

    def _nearest(self, rows: Tensor, count: int) -> Tensor:
        features, flat = self.banks["features"], rows.flatten()
        return nearest_rows(features[flat], features, count, own=flat).view(*rows.shape, -1)


class Nrc(_Banked):
    def __init__(self, settings: NrcSettings) -> None:
        super().__init__()
        self.settings = settings

    @hookimpl
    def losses(self, step: Step) -> dict[str, Tensor]:
        settings, scores = self.settings, self.banks["scores"]
        rows, probabilities = self._refresh(step)
        more = settings.late_increase * (step.progress >= 0.5)
        near = self._nearest(rows, settings.neighbours + more)
        expanded = self._nearest(near, settings.expanded + more)
        weights = maths.reciprocal_weights(rows, expanded, settings.weak_weight)
        return {
            "neighbours": maths.attraction(probabilities, scores[near], weights),
            "expanded": maths.attraction(
                probabilities, scores[expanded.flatten(1)], settings.weak_weight
            ),
            "diversity": settings.diversity_weight
            * diversity_loss(probabilities, step.class_prior),
        }


class Aad(_Banked):
    def __init__(self, settings: AadSettings) -> None:
        super().__init__()
        self.settings = settings

    @hookimpl
    def losses(self, step: Step) -> dict[str, Tensor]:
        settings = self.settings
        rows, probabilities = self._refresh(step)
        near = self._nearest(rows, settings.neighbours)
        weight = (1 + 10 * step.progress) ** -settings.dispersion_decay
        if settings.cap_dispersion:
            # An image has about this many classmates in the batch, and is pushed from them all.
            classmates = max(1, len(rows) - 1) / step.setup.classes
            weight *= min(1, 0.75 * settings.neighbours / classmates)
        return {
            "neighbours": maths.attraction(probabilities, self.banks["scores"][near]),
            "dispersion": weight * maths.dispersion(probabilities, step.class_prior),
        }

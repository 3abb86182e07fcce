"""Sharpness-aware minimisation (Foret et al., ICLR 2021) of the information loss.

sfda-engine run --plugin examples/sam.py
"""

import torch
from pydantic import Field

from sfda_engine import Manifest, Settings, hookimpl
from sfda_engine.functional import information_maximization


class SamSettings(Settings):
    radius: float = Field(default=0.05, ge=0, description="ρ: of the step uphill.")


class Sam:
    def __init__(self, settings):
        self.settings = settings

    @hookimpl
    def stages(self, setup):
        return [setup.adapt_stage(passes=2)]

    @hookimpl
    def losses(self, step):
        def loss(outputs):
            return information_maximization(outputs.probabilities, step.class_prior)

        gradients = step.gradients(loss(step.forward()))
        norm = torch.stack([gradient.norm() for gradient in gradients.values()]).norm()
        uphill = {
            each.name: each.value + gradients[each.name] * self.settings.radius / (norm + 1e-12)
            for each in step.parameters
            if each.name in gradients
        }
        # The first pass has already counted this batch in BatchNorm's statistics.
        return {"information": loss(step.forward(mode="paused", weights=uphill))}


MANIFEST = Manifest(
    summary="Descends from the worst weights nearby, and so into flat minima.",
    factory=Sam,
    settings=SamSettings,
    terms=("information",),
)

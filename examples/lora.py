"""LoRA (Hu et al., ICLR 2022) on a frozen backbone: `sfda-engine run --plugin examples/lora.py`."""

import torch
from pydantic import Field
from torch import nn

from sfda_engine import Manifest, Settings, hookimpl
from sfda_engine.functional import information_maximization


class LoraSettings(Settings):
    rank: int = Field(default=4, ge=1, description="r: of each weight's change.")


class LowRank(nn.Module):
    """W + BA, with a convolution's weight taken as a matrix. B starts at zero."""

    def __init__(self, weight, rank):
        super().__init__()
        outputs, inputs = weight.flatten(1).shape
        self.down = nn.Parameter(torch.randn(rank, inputs) / inputs**0.5)
        self.up = nn.Parameter(torch.zeros(outputs, rank))

    def forward(self, weight):
        return weight + (self.up @ self.down).view(weight.shape)


class Lora:
    def __init__(self, settings):
        self.settings = settings

    @hookimpl
    def stages(self, setup):
        recipe = {"optimizer": "adamw", "learning_rate": 1e-3, "warmup": 0.1, "cosine": True}
        return [setup.adapt_stage(trains=(), rate_decay=0, **recipe)]

    @hookimpl
    def adapters(self, context):
        return {
            f"{name}.weight": LowRank(layer.weight, self.settings.rank)
            for name, layer in context.network.backbone.named_modules(prefix="backbone")
            if isinstance(layer, nn.Linear | nn.Conv2d)
        }

    @hookimpl
    def losses(self, step):
        probabilities = step.forward().probabilities
        return {"information": information_maximization(probabilities, step.class_prior)}


MANIFEST = Manifest(
    summary="Information maximisation through low-rank changes to the backbone.",
    factory=Lora,
    settings=LoraSettings,
    needs=("pixels",),
    terms=("information",),
)

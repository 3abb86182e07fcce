"""`--class-prior`: how common each class is taken to be, for the plugins that ask."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sfda_engine.data.bank import Domain
from sfda_engine.functional import estimated_prior, even_shares, evenness, is_narrow
from sfda_engine.model.modes import statistics_layers
from sfda_engine.model.network import Outputs
from sfda_engine.model.prefix import first_reached
from sfda_engine.training.passes import Passes
from sfda_engine.training.stage import Stage

_SAMPLE = 64
"""Enough images to measure the first layer's statistics."""
_FAR = 0.5
"""A divergence that dimming or haze reaches, and a change of classes does not."""
_EVEN_FROM = 0.99
"""The evenness of a uniform prior, less rounding."""


@dataclass
class ClassPrior:
    """Attributes:
    shares: (classes,) the prior.
    narrow: The target is nearly one class.
    note: What the user should know of an estimate. It is said once a plugin uses that.
    """

    shares: Tensor
    narrow: bool = False
    note: str = ""
    say: Callable[[str], None] | None = None

    def read(self) -> Tensor:
        if self.note and self.say:
            self.say(self.note)
            self.note = ""
        return self.shares

    def statistics_share(self, stage: Stage) -> float:
        """The share of BatchNorm layers that learn. One class's statistics would only do harm."""
        return float(not self.narrow) if stage.batch_statistics is None else stage.batch_statistics

    def state_dict(self) -> dict[str, Any]:
        return {"shares": self.shares, "narrow": self.narrow, "note": self.note}


def settle(outputs: Outputs, target: Domain, passes: Passes, given: Tensor | None) -> ClassPrior:
    """The `given` prior, or else an estimate from the source model's `outputs`."""
    piled = is_narrow(outputs.logits)
    if given is not None:
        return ClassPrior(given, narrow=piled and evenness(given) < _EVEN_FROM)
    classes = outputs.logits.shape[1]
    if piled and len(target) >= _SAMPLE and _input_shift(target, passes) > _FAR:
        return ClassPrior(even_shares(classes, outputs.logits.device))
    prior = estimated_prior(outputs.features, outputs.logits)
    if evenness(prior) >= _EVEN_FROM:
        return ClassPrior(prior)
    seen = "gives most images one class" if piled else "favours some classes"
    note = (
        f"The source model {seen}, and the class prior follows it. If the target's classes are "
        "even, the shift is severe: run again with --class-prior uniform."
    )
    return ClassPrior(prior, piled, note)


@torch.no_grad()
def _input_shift(target: Domain, passes: Passes) -> float:
    """How far the images lie from the statistics of the backbone's first BatchNorm layer.

    That layer sees brightness, contrast and colour, and little of an image's class. So it tells a
    model that a shift has blinded from one that is right to see a single class. The distance is the
    symmetric Kullback–Leibler divergence of normal fits, in the median channel.
    """
    network, runtime = passes.network.eval(), passes.runtime
    images = runtime.laid_out(network, runtime.inputs(target.bank.peek(target.rows[:_SAMPLE])))
    layer, inputs = first_reached(network.backbone, statistics_layers(network.backbone), images)
    # A layer that has counted no batch still has its published statistics, not the source's.
    if layer is None or not layer.num_batches_tracked:
        return 0.0
    variance, mean = torch.var_mean(inputs[0], (0, *range(2, inputs[0].ndim)))
    own, kept, gap = variance + layer.eps, layer.running_var + layer.eps, mean - layer.running_mean
    return float(((own + gap**2) / kept + (kept + gap**2) / own).median()) / 2 - 1

"""`--class-prior`: how common each class is taken to be, for the plugins that ask."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sfda_engine.data.image_cache import Domain
from sfda_engine.functional import estimated_prior, evenness, is_narrow
from sfda_engine.hooks.stage import Stage
from sfda_engine.hooks.values import Outputs
from sfda_engine.model.modes import statistics_layers
from sfda_engine.model.prefix import first_reached
from sfda_engine.model.sharding import forked_randomness
from sfda_engine.progress import Notes
from sfda_engine.training.inputs import PixelInputs

_SAMPLE = 64
"""Enough images to measure the first layer's statistics."""
_FAR = 0.15
"""A divergence that a change of classes does not reach: one class alone stays under half of it."""
_EVEN_FROM = 0.99
"""The evenness of a uniform prior, less rounding."""


@dataclass
class ClassPrior:
    """An estimate takes a graph of the target, so it is made only once a plugin reads it.

    Attributes:
        distribution: (classes,) the prior: given, or even until the source model meets the target.
        narrow: The target is nearly one class.
        assumed: A plugin has settled the prior.
    """

    distribution: Tensor
    given: bool
    notes: Notes
    narrow: bool = False
    assumed: bool = False
    _to_estimate_from: tuple[Tensor, Tensor] | None = None

    def settle(self, outputs: Outputs, target: Domain, inputs: PixelInputs) -> None:
        """From the source model's `outputs`."""
        piled = is_narrow(outputs.logits)
        if self.given:
            self.narrow = piled and evenness(self.distribution) < _EVEN_FROM
        elif not (piled and len(target) >= _SAMPLE and _input_shift(target, inputs) > _FAR):
            self._to_estimate_from = outputs.features, outputs.logits
            self.narrow = piled and evenness(estimated_prior(*self._to_estimate_from)) < _EVEN_FROM

    def assume(self, shares: Tensor) -> None:
        if not self.given:
            self.distribution, self.assumed, self._to_estimate_from = shares, True, None

    def undo_assumption(self, earlier: dict[str, Any]) -> None:
        if self.assumed:
            self.load_state_dict(earlier)

    def read(self) -> Tensor:
        if self._to_estimate_from:
            # When it is first read differs in a resumed run, so it draws nothing from the stream.
            with forked_randomness(self.distribution.device):
                torch.manual_seed(0)
                self.distribution = estimated_prior(*self._to_estimate_from)
            self._to_estimate_from = None
            if evenness(self.distribution) < _EVEN_FROM:
                seen = "gives most images one class" if self.narrow else "favours some classes"
                self.notes.say(
                    f"The source model {seen}, and the class prior follows it. If the target's "
                    "classes are even, the shift is severe: run again with --class-prior uniform."
                )
        return self.distribution

    def statistics_share(self, stage: Stage) -> float:
        """The share of BatchNorm layers that learn. One class's statistics would only do harm."""
        return float(not self.narrow) if stage.batch_statistics is None else stage.batch_statistics

    def state_dict(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("given", "notes")}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)


@torch.no_grad()
def _input_shift(target: Domain, feed: PixelInputs) -> float:
    """How far the images lie from the statistics of the backbone's first BatchNorm layer.

    That layer sees brightness, contrast and colour, and little of an image's class. So it tells a
    model that a shift has blinded from one that is right to see a single class. The distance is the
    symmetric Kullback–Leibler divergence of normal fits, in the median channel.
    """
    network, runtime = feed.network.eval(), feed.runtime
    images = runtime.laid_out(network, runtime.inputs(target.cache.peek(target.rows[:_SAMPLE])))
    layer, inputs = first_reached(network.backbone, statistics_layers(network.backbone), images)
    # A layer that has counted no batch still has its published statistics, not the source's.
    if layer is None or not layer.num_batches_tracked:
        return 0.0
    variance, mean = torch.var_mean(inputs[0], (0, *range(2, inputs[0].ndim)))
    own, kept, gap = variance + layer.eps, layer.running_var + layer.eps, mean - layer.running_mean
    return float(((own + gap**2) / kept + (kept + gap**2) / own).median()) / 2 - 1

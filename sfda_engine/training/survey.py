"""What the source model's first look at the target says about its classes."""

from dataclasses import dataclass

import torch
from torch import Tensor

from sfda_engine.data.bank import Domain
from sfda_engine.functional import estimated_prior, even_shares, evenness, is_narrow
from sfda_engine.model.modes import statistics_layers
from sfda_engine.model.network import Outputs
from sfda_engine.model.prefix import first_reached
from sfda_engine.training.passes import Passes

_SAMPLE = 64
_FAR = 0.5


@dataclass(frozen=True)
class Survey:
    """Attributes:
    prior: (classes,) shares.
    narrow: The target is nearly one class.
    note: What the user should know of an estimate.
    """

    prior: Tensor
    narrow: bool = False
    note: str = ""


def survey(outputs: Outputs, target: Domain, passes: Passes, given: Tensor | None) -> Survey:
    piled = is_narrow(outputs.logits)
    if given is not None:
        return Survey(given, narrow=piled and evenness(given) < 0.99)
    classes = outputs.logits.shape[1]
    if piled and len(target) >= _SAMPLE and _input_shift(target, passes) > _FAR:
        return Survey(even_shares(classes, outputs.logits.device))
    prior = estimated_prior(outputs.features, outputs.logits)
    if evenness(prior) >= 0.99:
        return Survey(prior)
    if piled:
        note = (
            "The model gives most images one class, and is taken at its word. If the target does "
            "hold every class, the shift is severe: run again with --class-prior uniform."
        )
    else:
        note = (
            f"Classes seem missing or rare: as varied as {evenness(prior) * classes:.0f} even ones."
        )
    return Survey(prior, piled, note)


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

"""The last layer, in closed form: a discriminant of the target, at an honest temperature."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils import parametrize

_EMPTY_CLASS = 1e-3
"""The images that a class with no label counts as, which keeps its logit finite."""
_FOLDS = 5
"""Each then sees four fifths of the images, and is nearly as good as the whole."""
_RIDGE = 0.1
"""Of a feature's mean variance: enough to keep a correction from fitting noise."""
_BLANK_CONFIDENCE = 0.25
"""How far from chance towards certainty a blank frame's confidence may go."""


def linear_discriminant(features: Tensor, labels: Tensor, shrinkage: float) -> Tensor:
    """(classes, width + 1) weights and then biases, from (n, width) features.

    Each row of the (n, classes) soft `labels` sums to its image's weight.
    """
    weights, sizes = labels.sum(dim=1), labels.sum(dim=0) + _EMPTY_CLASS
    mean = weights @ features / weights.sum()
    centred = features - mean
    # One more image at the overall mean keeps a tiny class from claiming a far corner.
    means = labels.T @ centred / (sizes[:, None] + 1)
    covariance = ((centred.T * weights) @ centred - (means.T * sizes) @ means) / weights.sum()
    shrunk = _with_ridge((1 - shrinkage) * covariance, shrinkage * covariance.diagonal().mean())
    directions = torch.linalg.solve(shrunk, means.T).T
    biases = (sizes / sizes.sum()).log() - (directions * (means / 2 + mean)).sum(dim=1)
    return torch.cat([directions, biases[:, None]], dim=1)


def held_out_logits(features: Tensor, labels: Tensor, shrinkage: float) -> Tensor:
    """(n, classes) for each row, from a `linear_discriminant` that was fitted without it."""
    logits = torch.empty_like(labels)
    folds = torch.arange(len(labels), device=labels.device) % _FOLDS
    for fold in range(_FOLDS):
        fitted = linear_discriminant(features, labels * (folds != fold)[:, None], shrinkage)
        logits[fold::_FOLDS] = with_ones(features[fold::_FOLDS]) @ fitted.T
    return logits


def ridge_regression(inputs: Tensor, targets: Tensor) -> Tensor:
    """The (outputs, width) weights that best map (n, width) inputs to (n, outputs) targets."""
    ridge = _RIDGE * len(inputs) * inputs.var(dim=0).mean()
    return torch.linalg.solve(_with_ridge(inputs.T @ inputs, ridge), inputs.T @ targets).T


def _with_ridge(square: Tensor, ridge: Tensor) -> Tensor:
    return square.diagonal_scatter(square.diagonal() + ridge.clamp_min(1e-12))


def spread(logits: Tensor) -> Tensor:
    """How far (n, classes) logits lie from their row's mean."""
    return (logits - logits.mean(dim=1, keepdim=True)).std().clamp_min(1e-12)


def doubtful(logits: Tensor) -> Tensor:
    """(n, classes) logits with the same likeliest class, and little confidence in it."""
    classes = logits.shape[1]
    label = F.one_hot(logits.argmax(dim=1), classes)
    softened = (_BLANK_CONFIDENCE * label + (1 - _BLANK_CONFIDENCE) / classes).log()
    return softened - softened.mean(dim=1, keepdim=True)


def with_ones(features: Tensor) -> Tensor:
    """(n, width + 1), so that a last column of weights is a bias."""
    return F.pad(features, (0, 1), value=1)


def weights_of(layer: nn.Linear) -> Tensor:
    """(outputs, inputs + 1), with the biases last."""
    bias = layer.weight.new_zeros(layer.out_features) if layer.bias is None else layer.bias
    return torch.cat([layer.weight, bias[:, None]], dim=1)


def assign(layer: nn.Linear, weights: Tensor, inputs: Tensor, wanted: Tensor) -> None:
    """Give a layer such `weights`, corrected so that (n, inputs + 1) `inputs` give the `wanted`
    (n, outputs) logits. In a layer with no bias, that also makes up for the lost one."""
    columns = layer.in_features + (layer.bias is not None)
    inputs, weights = inputs[:, :columns], weights[:, :columns]
    weights = weights + ridge_regression(inputs, wanted - inputs @ weights.T)
    weight = weights[:, : layer.in_features].contiguous()
    if parametrize.is_parametrized(layer):
        layer.weight = weight
    else:
        layer.weight.copy_(weight)
    if layer.bias is not None:
        layer.bias.copy_(weights[:, -1])

"""Building the modules that a `Head` describes."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.parametrizations import weight_norm

from sfda_engine.hooks.head import Layer
from sfda_engine.model.kernels import Dropout

ACTIVATIONS: dict[str, type[nn.Module]] = {
    **{"relu": nn.ReLU, "gelu": nn.GELU, "silu": nn.SiLU, "tanh": nn.Tanh, "elu": nn.ELU},
    **{"leaky_relu": nn.LeakyReLU, "hardswish": nn.Hardswish, "sigmoid": nn.Sigmoid},
}


class Adapter(nn.Linear):
    """x + Wx. It starts as the identity, and weight decay pulls it back there.

    It has no bias, so that it folds into a classifier that has none.
    """

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.weight)

    def forward(self, features: Tensor) -> Tensor:
        return features + super().forward(features)


class UnitLength(nn.Module):
    def __init__(self, length: float) -> None:
        super().__init__()
        self.length = length

    def forward(self, features: Tensor) -> Tensor:
        return self.length * F.normalize(features, dim=1)


def build_layers(layers: Sequence[Layer], width: int, classes: int) -> tuple[nn.Sequential, int]:
    """The layers, for inputs of `width`, and the width of their outputs."""
    built = nn.Sequential()
    for layer in layers:
        module: nn.Module
        match layer.kind:
            case "linear" | "weight_norm":
                module = nn.Linear(width, layer.width or classes, bias=layer.bias)
                width = module.out_features
            case "adapter":
                module = Adapter(width, width, bias=False)
            case "batch_norm":
                module = nn.BatchNorm1d(width)
            case "layer_norm":
                module = nn.LayerNorm(width)
            case "identity":
                module = nn.Identity()
            case "dropout":
                module = Dropout(layer.amount)
            case "unit_length":
                module = UnitLength(layer.amount)
            case activation:
                module = ACTIVATIONS[activation]()
        _initialise(module, layer)
        built.append(weight_norm(module) if layer.kind == "weight_norm" else module)
    return built, width


@torch.no_grad()
def _initialise(module: nn.Module, layer: Layer) -> None:
    for name, value in module.named_parameters():
        if layer.init == "small":
            value.normal_(float(layer.kind == "batch_norm" and name == "weight"), 0.01)
        elif name == "bias" and (layer.init == "xavier" or layer.kind == "weight_norm"):
            value.zero_()
        elif layer.init == "xavier":
            nn.init.xavier_normal_(value)

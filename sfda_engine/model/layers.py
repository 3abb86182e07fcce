"""The layers that follow a backbone, as data, so that a saved model needs no plugin to load."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.parametrizations import weight_norm

from sfda_engine.model.kernels import Dropout
from sfda_engine.settings import Settings

ACTIVATIONS: dict[str, type[nn.Module]] = {
    **{"relu": nn.ReLU, "gelu": nn.GELU, "silu": nn.SiLU, "tanh": nn.Tanh, "elu": nn.ELU},
    **{"leaky_relu": nn.LeakyReLU, "hardswish": nn.Hardswish, "sigmoid": nn.Sigmoid},
}
_AFFINE = ("linear", "weight_norm", "adapter", "batch_norm", "dropout")


class Layer(Settings):
    """Attributes:
    width: A linear layer's outputs; None means one a class.
    amount: The dropout rate, or the length that `unit_length` scales to.
    init: `xavier` is Xavier-normal with zero bias; `small` is noise of deviation 0.01.
    """

    kind: Literal[
        "linear", "weight_norm", "adapter", "batch_norm", "layer_norm", "dropout", "unit_length",
        "identity", "relu", "gelu", "silu", "tanh", "elu", "leaky_relu", "hardswish", "sigmoid",
    ]  # fmt: skip
    width: int | None = None
    bias: bool = True
    amount: float = 1.0
    init: Literal["default", "xavier", "small"] = "default"


class Head(Settings):
    """The neck makes the features that methods work on; the classifier turns them into logits."""

    neck: tuple[Layer, ...] = ()
    classifier: tuple[Layer, ...] = (Layer(kind="linear"),)

    @classmethod
    def bottleneck(cls, dropout: bool = False, width: int = 256) -> "Head":
        """A normalised bottleneck and a weight-normalised classifier: the default for training."""
        neck = [Layer(kind="linear", width=width, init="xavier"), Layer(kind="batch_norm")]
        neck += [Layer(kind="dropout", amount=0.5)] if dropout else []
        return cls(neck=tuple(neck), classifier=(Layer(kind="weight_norm"),))

    @property
    def is_affine(self) -> bool:
        """Whether, in eval mode, it equals one linear layer."""
        return all(x.kind in _AFFINE for x in (*self.neck, *self.classifier))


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

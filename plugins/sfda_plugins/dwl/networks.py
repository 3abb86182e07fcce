from typing import Literal

from torch import nn

from sfda_engine import Head, Layer


def head(small_backbone: bool) -> Head:
    """A classifier of three linear layers, after a bottleneck if the backbone is a digit net."""
    width = 100 if small_backbone else 1024
    init: Literal["default", "small"] = "default" if small_backbone else "small"
    dropout = Layer(kind="dropout", amount=0.5)
    block = (
        dropout,
        Layer(kind="linear", width=width, init=init),
        Layer(kind="batch_norm", init=init),
        Layer(kind="relu"),
    )
    neck = Head.bottleneck(dropout=True).neck if small_backbone else ()
    return Head(neck=neck, classifier=(*block, *block, dropout, Layer(kind="linear", init=init)))


def discriminator(width: int) -> nn.Sequential:
    """From (n, width) features to (n, 1) logits of being from the source."""
    layers = [nn.Linear(width, 1024), nn.Linear(1024, 1024), nn.Linear(1024, 1)]
    for layer, deviation in zip(layers, (0.01, 0.01, 0.3), strict=True):
        nn.init.normal_(layer.weight, std=deviation)
        nn.init.zeros_(layer.bias)
    first, second, last = layers
    return nn.Sequential(
        first, nn.ReLU(), nn.Dropout(0.5), second, nn.ReLU(), nn.Dropout(0.5), last
    )

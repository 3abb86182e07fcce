"""Small backbones for digits, which train from random weights."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import nn


@dataclass(frozen=True)
class DigitNet:
    stages: Callable[[], list[nn.Module]]
    image_size: int
    channels: int


def _lenet() -> list[nn.Module]:
    return [
        nn.Sequential(nn.Conv2d(1, 20, 5), nn.MaxPool2d(2), nn.ReLU()),
        # Dropping whole channels commutes with pooling, and costs a quarter as much after it.
        nn.Sequential(nn.Conv2d(20, 50, 5), nn.MaxPool2d(2), nn.ReLU(), nn.Dropout2d(0.5)),
    ]


def _lenet_bn() -> list[nn.Module]:
    return [
        nn.Sequential(nn.Conv2d(given, made, 5), nn.BatchNorm2d(made), nn.ReLU(), nn.MaxPool2d(2))
        for given, made in ((1, 32), (32, 48))
    ]


def _dtn() -> list[nn.Module]:
    return [
        nn.Sequential(
            nn.Conv2d(given, made, 5, stride=2, padding=2),
            nn.BatchNorm2d(made),
            nn.Dropout2d(dropout),
            nn.ReLU(),
        )
        for given, made, dropout in ((3, 64, 0.1), (64, 128, 0.3), (128, 256, 0.5))
    ]


def _svhn_cnn() -> list[nn.Module]:
    def convolution(given: int, made: int) -> list[nn.Module]:
        return [nn.Conv2d(given, made, 5, padding=2), nn.BatchNorm2d(made), nn.ReLU()]

    return [
        nn.Sequential(*convolution(3, 64), nn.MaxPool2d(3, stride=2, padding=1)),
        nn.Sequential(*convolution(64, 64), nn.MaxPool2d(3, stride=2, padding=1)),
        nn.Sequential(*convolution(64, 128), nn.Flatten()),
        nn.Sequential(nn.Linear(8192, 3072), nn.BatchNorm1d(3072), nn.ReLU(), nn.Dropout(0.5)),
    ]


DIGIT_NETS = {
    "lenet": DigitNet(_lenet, 28, 1),
    "lenet-bn": DigitNet(_lenet_bn, 28, 1),
    "dtn": DigitNet(_dtn, 32, 3),
    "svhn-cnn": DigitNet(_svhn_cnn, 32, 3),
}

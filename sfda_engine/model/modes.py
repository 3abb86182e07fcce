"""Running a network in another mode for one pass."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from sfda_engine.hooks.values import Mode


def statistics_layers(module: nn.Module) -> list[nn.Module]:
    """Its layers that normalise by statistics kept from training."""
    return [m for m in module.modules() if isinstance(m, _BatchNorm) and m.track_running_stats]


def learning_layers(module: nn.Module, frozen: set[nn.Parameter]) -> list[nn.Module]:
    """Its layers that have parameters, none of them frozen."""
    return [m for m in module.modules() if (own := set(m.parameters())) and not own & frozen]


@contextmanager
def in_mode(network: nn.Module, mode: Mode, batches_done: int = 0) -> Iterator[None]:
    """See `Step.forward`. `batches_done` is how many the statistics already average."""
    changes: list[tuple[nn.Module, str, Any]] = []
    if mode != "train":
        training = [layer for layer in network.modules() if layer.training]
        norms = [layer for layer in statistics_layers(network) if layer.training]
        if mode == "paused":
            changes += [(layer, "track_running_stats", False) for layer in norms]
        elif mode == "eval":
            changes += [(layer, "training", False) for layer in training]
        else:
            changes += [(layer, "training", False) for layer in training if layer not in norms]
            changes += [(layer, "momentum", 1 / (batches_done + 1)) for layer in norms]
    before = [(layer, name, getattr(layer, name)) for layer, name, _ in changes]
    try:
        for layer, name, value in changes:
            setattr(layer, name, value)
        yield
    finally:
        for layer, name, value in before:
            setattr(layer, name, value)

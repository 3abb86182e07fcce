"""Weights that stand beside a network's own: an adapter's, or a moving average."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn


class _Around(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward[T](self, work: Callable[[], T]) -> T:
        return work()


def with_weights[T](network: nn.Module, weights: Mapping[str, Tensor], work: Callable[[], T]) -> T:
    """`work()`, while some of the network's tensors have other values."""
    if not weights:
        return work()
    named = {f"network.{name}": value for name, value in weights.items()}
    return torch.func.functional_call(_Around(network), named, (work,))


class Adapters(nn.ModuleList):
    """Modules that make some of a network's tensors from their `originals`."""

    def __init__(self, network: nn.Module, modules: Mapping[str, nn.Module]) -> None:
        super().__init__(modules.values())
        self.adapted = {name: network.get_parameter(name) for name in modules}
        self.originals = {name: value.detach().clone() for name, value in self.adapted.items()}

    def weights(self) -> dict[str, Tensor]:
        pairs = zip(self.originals.items(), self, strict=True)
        return {name: module(original) for (name, original), module in pairs}

    @torch.no_grad()
    def merge(self) -> None:
        for name, value in self.eval().weights().items():
            self.adapted[name].copy_(value)

    def get_extra_state(self) -> dict[str, Tensor]:
        return self.originals

    def set_extra_state(self, state: Any) -> None:
        self.originals = state


class MovingAverage:
    """Of some tensors of a network's state, in float32 like them: in bfloat16 a slow average's
    steps would round to nothing."""

    def __init__(self, network: nn.Module, names: Iterable[str], momentum: float) -> None:
        state, self._momentum = network.state_dict(), momentum
        self._followed = {name: state[name] for name in names if state[name].is_floating_point()}
        self.weights = {name: value.clone() for name, value in self._followed.items()}

    @torch.no_grad()
    def update(self, adapted: Mapping[str, Tensor]) -> None:
        """`adapted` holds the present values of tensors that the network does not have yet."""
        if self.weights:
            present = [adapted.get(name, self._followed[name]) for name in self.weights]
            torch._foreach_lerp_(list(self.weights.values()), present, 1 - self._momentum)

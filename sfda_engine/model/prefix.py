"""Cutting any backbone where its frozen layers end, so that what they compute can be kept."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from sfda_engine.model.modes import learning_layers


class _Reached(Exception):
    """Ends a forward pass early. Its arguments are the module reached and that one's inputs."""


@contextmanager
def _before(modules: Sequence[nn.Module], hook: Callable[..., Any]) -> Iterator[None]:
    with ExitStack() as handles:
        for module in modules:
            handles.enter_context(module.register_forward_pre_hook(hook))
        yield


def is_watched(network: nn.Module) -> bool:
    """Whether any layer has a hook, which must see every pass of the real images."""
    return any(
        x._forward_hooks or x._forward_pre_hooks or x._backward_hooks or x._backward_pre_hooks
        for x in network.modules()
    )


def first_reached(backbone: nn.Module, among: Sequence[nn.Module], images: Tensor) -> tuple:
    """The first of `among` that a forward pass calls, and its inputs. The pass ends there."""

    def stop(module: nn.Module, inputs: tuple) -> None:
        raise _Reached(module, inputs)

    try:
        with _before(among, stop):
            backbone(images)
    except _Reached as reached:
        return reached.args
    return None, ()


@dataclass(frozen=True)
class Cut:
    """A backbone in two halves. `module` is the first that learns, and `probe` any one image."""

    backbone: nn.Module
    module: nn.Module
    probe: Tensor

    @classmethod
    def find(cls, backbone: nn.Module, frozen: set[nn.Parameter], probe: Tensor) -> Cut | None:
        """None unless one frozen tensor carries all that the rest needs. `probe` is two images."""
        backbone.eval()
        for value in backbone.parameters():
            value.requires_grad = value not in frozen
        learning = learning_layers(backbone, frozen)
        with torch.enable_grad():
            module, inputs = first_reached(backbone, learning, probe)
        if len(inputs) != 1 or not isinstance(inputs[0], Tensor) or inputs[0].requires_grad:
            return None
        cut = cls(backbone, module, probe[:1].flip(2))
        with torch.no_grad():
            try:
                halves = cut.second_half(cut.first_half(probe))
            except RuntimeError:  # Something goes around the cut, and its batch no longer fits.
                return None
            return cut if halves.equal(backbone(probe)) and len(inputs[0]) == len(probe) else None

    def first_half(self, images: Tensor) -> Tensor:
        return first_reached(self.backbone, [self.module], images)[1][0]

    def second_half(self, activations: Tensor) -> Tensor:
        """No library can start a forward pass midway, so one image leads the way to the cut."""
        with _before([self.module], lambda *_: (activations,)):
            return self.backbone(self.probe)

"""Finding the layers that make any model's logits, and cutting them off."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from sfda_engine.errors import InputError


def logits_in(output: Any) -> Tensor:
    """(n, outputs) from what a model returns."""
    logits = output.get("logits") if isinstance(output, Mapping) else output
    if not isinstance(logits, Tensor) or logits.ndim not in (1, 2):
        raise InputError(
            "the module must return one tensor with a row for each image, or a dict with `logits`."
        )
    return logits.reshape(len(logits), -1)


@torch.no_grad()
def find_final_layers(model: nn.Module, images: Tensor) -> tuple[str, ...]:
    """The last linear layer, or the two that a distilled model averages, if the model's output is
    theirs up to a softmax. Their outputs are replaced by noise to tell, so any weights will do."""
    shape = logits_in(model.eval()(images)).shape
    generator, noise = torch.Generator().manual_seed(0), {}

    def replaced(path: str, output: Tensor) -> Tensor | None:
        if output.numel() != shape.numel():
            return None
        noise[path] = torch.randn(shape, generator=generator)
        return noise[path].view_as(output).clone()

    with ExitStack() as hooks:
        for path, layer in model.named_modules():
            if path and _is_plain_linear(layer):
                hooks.enter_context(
                    layer.register_forward_hook(lambda _, __, out, path=path: replaced(path, out))
                )
        output = logits_in(model(images))
    called = list(noise)
    for paths in (*([path] for path in reversed(called)), *[called[-2:]] * (len(called) > 1)):
        logits = torch.stack([noise[path] for path in paths]).mean(dim=0)
        squashed = (
            [logits.softmax(1), logits.log_softmax(1)] if shape[1] > 1 else [logits.sigmoid()]
        )
        if any(output.allclose(each, atol=1e-5) for each in (logits, *squashed)):
            return tuple(paths)
    return ()


def _is_plain_linear(layer: nn.Module) -> bool:
    """A subclass may compute something else, and weight norm and pruning compute the weight."""
    known = type(layer).__module__.startswith(("torch.nn.modules", "timm.layers.linear"))
    pointwise = isinstance(layer, nn.Conv2d) and (layer.kernel_size, layer.groups) == ((1, 1), 1)
    return known and (isinstance(layer, nn.Linear) or pointwise) and "weight" in layer._parameters


class _Tap(nn.Module):
    """Keeps a removed layer's input, and lets the model's own code finish on zeros."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.width = getattr(layer, "out_features", None) or getattr(layer, "out_channels", 1)
        self.spatial = (1, 1) * isinstance(layer, nn.Conv2d)
        self.seen: list[Tensor] = []

    def forward(self, features: Tensor) -> Tensor:
        self.seen[:] = [features.flatten(1)]
        return features.new_zeros(features.shape[0], self.width, *self.spatial)


def cut_off(model: nn.Module, paths: Sequence[str]) -> nn.Module:
    """Make `model` return what these layers took in, side by side, or with none, its logits.

    It is changed in place and not wrapped, so its keys and its library's helpers stay as they are.
    """
    for path in paths:
        model.set_submodule(path, _Tap(model.get_submodule(path)))

    def features(self: nn.Module, images: Tensor) -> Tensor:
        output = type(self).forward(self, images)
        taps: list[Any] = [self.get_submodule(path) for path in paths]
        return torch.cat([tap.seen.pop() for tap in taps], dim=1) if taps else logits_in(output)

    model.forward = MethodType(features, model)
    return model

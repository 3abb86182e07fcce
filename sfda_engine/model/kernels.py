"""Faster ways to the same values, where torch's default kernel is slow on a CPU."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from sfda_engine.model.devices import cpu_facts

_FEWEST_PRODUCTS = 2**24
"""Below this, converting a layer's inputs costs more than oneDNN saves."""
_USUAL_STRIDE = 32
"""Most networks bring an image of this size down to one pixel."""


class Dropout(nn.Dropout):
    """On a CPU, uniform numbers are drawn four times as fast as Bernoulli ones."""

    def forward(self, values: Tensor) -> Tensor:
        if not self.training or self.p == 1:
            return super().forward(values)
        return values * torch.rand_like(values).ge_(self.p).div_(1 - self.p)


@contextmanager
def fast_float32(image_size: int) -> Iterator[None]:
    """For a library's network on a CPU. Users' own modules may not bear it: any function mode turns
    off torch's fused attention, and is absent when a checkpointed pass is recomputed."""
    with ExitStack() as modes:
        # oneDNN has no second derivative, which a loss may need.
        if not torch.is_grad_enabled() and _mkl_is_slow():
            modes.enter_context(_OneDnnLinear())
        if image_size <= _USUAL_STRIDE:
            modes.enter_context(_OnePixelConvolutions())
        yield


class _OnePixelConvolutions(TorchFunctionMode):
    """A convolution with one output pixel is a linear layer, which trains several times as fast."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.conv2d and len(args) == 7 and _gives_one_pixel(*args):
            planes, weight, bias, _, (top, left), _, _ = args
            # Slicing with the channels last gives gradients that are laid out like the weights.
            planes, weight = planes.permute(0, 2, 3, 1), weight.permute(0, 2, 3, 1)
            planes = planes[:, : weight.shape[1] - top, : weight.shape[2] - left]
            weight = weight[:, top : top + planes.shape[1], left : left + planes.shape[2]]
            return F.linear(planes.flatten(1), weight.flatten(1), bias)[:, :, None, None]
        return func(*args, **(kwargs or {}))


def _gives_one_pixel(
    planes: Tensor, weight: Tensor, _: Any, stride: Any, padding: Any, dilation: Any, groups: int
) -> bool:
    pairs = all(isinstance(each, tuple) and len(each) == 2 for each in (stride, padding))
    if not (pairs and planes.ndim == 4 and dilation == (1, 1) and groups == 1):
        return False
    sides = zip(planes.shape[2:], weight.shape[2:], stride, padding, strict=True)
    return all(pad < kernel <= side + 2 * pad < kernel + step for side, kernel, step, pad in sides)


@cache
def _mkl_is_slow() -> bool:
    """MKL leaves an AMD CPU's AVX-512 unused, so there oneDNN is twice as fast."""
    return {"AuthenticAMD", "avx512f"} <= cpu_facts() and torch.backends.mkldnn.is_available()


class _OneDnnLinear(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.linear and len(args) == 3 and _suits_onednn(*args):
            inputs, weight, bias = args
            rows = inputs.reshape(-1, inputs.shape[-1]).to_mkldnn()
            return F.linear(rows, weight, bias).to_dense().view(*inputs.shape[:-1], -1)
        return func(*args, **(kwargs or {}))


def _suits_onednn(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """oneDNN reads a bias as one plain row, whatever its strides."""
    return (
        weight.ndim == 2
        and inputs.numel() * len(weight) >= _FEWEST_PRODUCTS
        and inputs.dtype == weight.dtype == torch.float32
        and (bias is None or (bias.shape == weight.shape[:1] and bias.is_contiguous()))
        and not torch.is_autocast_enabled("cpu")
    )

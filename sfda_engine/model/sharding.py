"""One batch through the backbone on several processes, with the result that one would get.

The loss is the same on every process, and their gradients are averaged. So each process's part
of the backward pass counts `ranks.count()` times.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from sfda_engine import ranks


def sharded(backbone: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
    if not 1 < ranks.count() <= len(inputs):
        return backbone(inputs)
    with _own_randomness(inputs.device), _SharedStatistics():
        own = backbone(_Part.apply(inputs))
    return whole(own, len(inputs))


def whole(own: Tensor, length: int) -> Tensor:
    """The values for a batch of `length`, from each process's `own` within `sharded`."""
    return _Whole.apply(own, length) if 1 < ranks.count() <= length else own


def forked_randomness(device: torch.device) -> AbstractContextManager:
    """Leaves the generators of the host and of `device` as it found them."""
    return torch.random.fork_rng([device] if device.type == "cuda" else [])


@contextmanager
def _own_randomness(device: torch.device) -> Iterator[None]:
    """Dropout must differ between the parts, and leave the generators that they share in step."""
    state = (
        partial(torch.cuda.get_rng_state, device) if device.type == "cuda" else torch.get_rng_state
    )
    with forked_randomness(device):
        torch.manual_seed(int(torch.randint(2**31, ())) + ranks.index())
        before = state()
        yield
        drew = not state().equal(before)
    if drew:
        torch.rand(())  # So that the next batch gets another seed.


def _assembled(part: Tensor, length: int) -> Tensor:
    whole = part.new_zeros(length, *part.shape[1:])
    whole[ranks.share(length)] = part
    return ranks.summed(whole)


class _Part(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, whole: Tensor) -> Tensor:
        context.length = len(whole)
        return whole[ranks.share(len(whole))].clone()

    @staticmethod
    def backward(context: Any, gradient: Any) -> Tensor:
        return _assembled(gradient, context.length) / ranks.count()


class _Whole(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, part: Tensor, length: int) -> Tensor:
        return _assembled(part, length)

    @staticmethod
    def backward(context: Any, gradient: Any) -> tuple[Tensor, None]:
        return gradient[ranks.share(len(gradient))] * ranks.count(), None


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, values: Tensor) -> Tensor:
        return ranks.summed(values.clone())

    @staticmethod
    def backward(context: Any, gradient: Any) -> Tensor:
        return ranks.summed(gradient.contiguous().clone())


class _SharedStatistics(TorchFunctionMode):
    """torch's SyncBatchNorm runs only on GPUs, and would mean rebuilding the user's modules."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (_batch_norm if func is F.batch_norm else func)(*args, **(kwargs or {}))


def _batch_norm(
    values: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    if not training:
        return F.batch_norm(values, running_mean, running_var, weight, bias, False, momentum, eps)
    moments = torch.var_mean(values.float(), (0, *range(2, values.ndim)), correction=0)
    variance, mean = (moment.double() for moment in moments)
    own = torch.stack([torch.ones_like(mean), mean, variance + mean**2]) * values[:, 0].numel()
    count, total, squares = _Sum.apply(own)
    mean = total / count
    variance = (squares / count - mean**2).clamp_min(0)
    if running_mean is not None and running_var is not None:
        running_mean.lerp_(mean.detach().to(running_mean), momentum)
        running_var.lerp_((variance * count / (count - 1)).detach().to(running_var), momentum)
    scale = (variance + eps).rsqrt() * (1 if weight is None else weight)
    shift = (0 if bias is None else bias) - mean * scale
    shape = (-1, *[1] * (values.ndim - 2))
    return torch.addcmul(shift.float().view(shape), values, scale.float().view(shape)).to(values)

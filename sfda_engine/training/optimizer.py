"""A stage's default update: torch.optim's fused steps, with the plugins' masks around them.

These are its functions and not its classes, whose first use takes a second to import the compiler.
"""

from collections.abc import Sequence
from itertools import groupby

import torch
from torch import Tensor
from torch.optim.adam import adam

from sfda_engine.functional import sgd_step
from sfda_engine.hooks.values import Parameter

_EPSILON = {"adam": 1e-8, "adamw": 1e-8, "relative_adam": 1e-15}
"""Large weights get small gradients, so the usual epsilon would depend on their scale."""
_SIZE_OF_ZEROS = 1e-3
"""The least size of a tensor that starts at zero, which would never move. It is Adafactor's."""


class Optimizer:
    """Fused SGD or Adam. `state` holds each parameter's buffers, by its name."""

    def __init__(self, kind: str) -> None:
        self._kind, self._is_adam = kind, kind in _EPSILON
        self.state: dict[str, list[Tensor]] = {}

    def step(self, parameters: Sequence[Parameter]) -> None:
        masked = [
            (p, p.active, p.value.clone()) for p in parameters if isinstance(p.active, Tensor)
        ]
        if self._kind == "relative_adam":
            # As Adafactor's relative steps (Shazeer and Stern, 2018). The rates stay on the device.
            for each in parameters:
                size = torch.maximum(
                    each.value.norm() / each.value.numel() ** 0.5, self._buffers(each)[3]
                )
                self._step_alike([each], each.rate * size)
        else:
            for (rate, _), group in groupby(parameters, key=lambda p: (p.rate, p.momentum)):
                self._step_alike(list(group), rate)
        for parameter, active, before in masked:
            torch.where(active, parameter.value, before, out=parameter.value)
            self.state[parameter.name][0].mul_(active)

    def _step_alike(self, group: list[Parameter], rate: Tensor | float) -> None:
        first = group[0]
        weights: list[Tensor] = [p.value for p in group]
        gradients = [p.gradient for p in group]
        means, *rest = map(list, zip(*map(self._buffers, group), strict=True))
        if self._is_adam:
            adam(
                weights,
                gradients,
                means,
                rest[0],
                [],
                rest[1],
                fused=True,
                amsgrad=False,
                beta1=first.momentum,
                beta2=0.999,
                lr=rate,
                weight_decay=first.weight_decay,
                eps=_EPSILON[self._kind],
                decoupled_weight_decay=self._kind == "adamw",
                maximize=False,
            )
        else:
            sgd_step(
                weights,
                gradients,
                means,
                rate=float(rate),
                momentum=first.momentum,
                weight_decay=first.weight_decay,
                nesterov=self._kind == "nesterov",
            )

    def _buffers(self, parameter: Parameter) -> list[Tensor]:
        if parameter.name not in self.state:
            value = parameter.value
            more = [torch.zeros_like(value), value.new_zeros(())] if self._is_adam else []
            if self._kind == "relative_adam":
                more.append(_SIZE_OF_ZEROS * (value.norm() == 0))
            self.state[parameter.name] = [torch.zeros_like(value), *more]
        return self.state[parameter.name]

"""The tensors that a stage trains, and its default update."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Literal

import torch
from torch import Tensor, nn
from torch.optim.adam import adam

from sfda_engine.functional import sgd_step
from sfda_engine.model.backbones import backbone_stages
from sfda_engine.model.modes import learning_layers, statistics_layers
from sfda_engine.model.network import Network
from sfda_engine.training.stage import Stage

Kind = Literal["weight", "norm", "other"]

_EPSILON = {"adam": 1e-8, "relative_adam": 1e-15}
"""Large weights get small gradients, so the usual epsilon would depend on their scale."""
_SIZE_OF_ZEROS = 1e-3
"""The least size of a tensor that starts at zero, which would never move. It is Adafactor's."""
_WEIGHTED = nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d | nn.MultiheadAttention
_WEIGHT_NAMES = ("weight", "in_proj_weight", "parametrizations.weight.original1")


@dataclass
class Parameter:
    """A trained tensor and the stage's settings for it.

    Attributes:
        name: Its path, such as `backbone.conv1.weight`.
        part: `backbone`, `neck`, `classifier`, or the name of an extra module.
        role: `weight` for a convolution's or linear layer's weight (its direction, under weight
            normalisation), `norm` for a normalisation layer's scale or shift, or else `other`.
        rate: Its learning rate at this step.
        active: What `partition_parameters` decided.
    """

    name: str
    part: str
    role: Kind
    value: nn.Parameter
    rate: float
    momentum: float
    weight_decay: float
    active: Tensor | bool = True

    @property
    def gradient(self) -> Tensor:
        """Only an update rule has it."""
        assert self.value.grad is not None
        return self.value.grad


def frozen_parameters(backbone: nn.Module, stage: Stage) -> set[nn.Parameter]:
    """The backbone's parameters that this stage leaves alone."""
    if "backbone" not in stage.trains or stage.depth == "head":
        return set(backbone.parameters())
    if not isinstance(stage.depth, int):
        return set()
    return {value for early in backbone_stages(backbone)[: -stage.depth] for value in early}


def learning_statistics(network: Network, stage: Stage, share: float) -> list[nn.Module]:
    """The BatchNorm layers that a stage trains, among the network's first `share` of them."""
    trained = {layer for part in stage.trains for layer in network.get_submodule(part).modules()}
    if frozen := frozen_parameters(network.backbone, stage):
        learning = learning_layers(network.backbone, frozen)
        trained -= {*network.backbone.modules()} - {x for each in learning for x in each.modules()}
    layers = statistics_layers(network)
    count = max(int(share * len(layers)), share > 0)
    return [layer for layer in layers[:count] if layer in trained]


def trained_parameters(
    network: Network, modules: Mapping[str, nn.Module], stage: Stage
) -> list[Parameter]:
    frozen = frozen_parameters(network.backbone, stage)
    parts: dict[str, nn.Module] = {part: network.get_submodule(part) for part in stage.trains}
    parts |= modules
    described = (p for part, module in parts.items() for p in _described(part, module, stage))
    return [parameter for parameter in described if parameter.value not in frozen]


def _described(part: str, module: nn.Module, stage: Stage) -> Iterator[Parameter]:
    roles: dict[int, Kind] = {}
    for layer in module.modules():
        if isinstance(layer, _WEIGHTED):
            roles |= {id(v): "weight" for k, v in layer.named_parameters() if k in _WEIGHT_NAMES}
        elif any("Norm" in kind.__name__ for kind in type(layer).__mro__):
            roles |= {id(value): "norm" for value in layer.parameters(recurse=False)}
    rate, momentum = stage.learning_rate, stage.momentum
    if part == "backbone":
        rate *= 1 if stage.backbone_rate is None else stage.backbone_rate
        momentum = momentum if stage.backbone_momentum is None else stage.backbone_momentum
    for name, value in module.named_parameters(prefix=part):
        role = roles.get(id(value), "other")
        yield Parameter(name, part, role, value, rate, momentum, stage.weight_decay)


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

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
from sfda_engine.model.network import Network
from sfda_engine.training.stage import Stage

Kind = Literal["weight", "norm", "other"]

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
        self._kind = kind
        self.state: dict[str, list[Tensor]] = {}

    def step(self, parameters: Sequence[Parameter]) -> None:
        masked = [
            (p, p.active, p.value.clone()) for p in parameters if isinstance(p.active, Tensor)
        ]
        for _, group in groupby(parameters, key=lambda p: (p.rate, p.momentum)):
            self._step_alike(list(group))
        for parameter, active, before in masked:
            torch.where(active, parameter.value, before, out=parameter.value)
            self.state[parameter.name][0].mul_(active)

    def _step_alike(self, group: list[Parameter]) -> None:
        first = group[0]
        weights: list[Tensor] = [p.value for p in group]
        gradients = [p.gradient for p in group]
        means, *rest = map(list, zip(*map(self._buffers, group), strict=True))
        if self._kind == "adam":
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
                lr=first.rate,
                weight_decay=first.weight_decay,
                eps=1e-8,
                maximize=False,
            )
        else:
            sgd_step(
                weights,
                gradients,
                means,
                rate=first.rate,
                momentum=first.momentum,
                weight_decay=first.weight_decay,
                nesterov=self._kind == "nesterov",
            )

    def _buffers(self, parameter: Parameter) -> list[Tensor]:
        if parameter.name not in self.state:
            value = parameter.value
            more = [torch.zeros_like(value), value.new_zeros(())] if self._kind == "adam" else []
            self.state[parameter.name] = [torch.zeros_like(value), *more]
        return self.state[parameter.name]

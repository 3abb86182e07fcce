"""One frozen plan for a stage that has started: what trains, and in which mode."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from torch import nn

from sfda_engine.hooks.network import PARTS
from sfda_engine.hooks.stage import Phase, Stage
from sfda_engine.hooks.values import Kind, Parameter, Schedule
from sfda_engine.model.backbones import backbone_stages
from sfda_engine.model.modes import learning_layers, statistics_layers
from sfda_engine.model.network import Network

_WEIGHTED = nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d | nn.MultiheadAttention
_WEIGHT_NAMES = ("weight", "in_proj_weight", "parametrizations.weight.original1")


@dataclass(frozen=True)
class StagePlan:
    """Attributes:
    parts: The network's parts, the extra modules and the adapters, by name.
    frozen: The backbone's parameters that stay as they are.
    learning: The modules that are in train mode, with all that is in them but the BatchNorm
        layers `keeping_statistics`. The other such layers there are `learning_statistics`.
    """

    stage: Stage
    network: Network
    parts: Mapping[str, nn.Module]
    parameters: list[Parameter]
    schedule: Schedule
    frozen: set[nn.Parameter]
    learning: list[nn.Module]
    keeping_statistics: list[nn.Module]
    learning_statistics: list[nn.Module]

    @classmethod
    def of(
        cls,
        stage: Stage,
        network: Network,
        statistics_share: float,
        modules: Mapping[str, nn.Module],
        adapted: frozenset[nn.Parameter] = frozenset(),
    ) -> StagePlan:
        """`adapted` tensors train through their adapters, which are among the `modules`."""
        frozen, schedule = _frozen_parameters(network.backbone, stage), Schedule()
        trained = {part: network.get_submodule(part) for part in stage.trains} | dict(modules)
        fixed = frozen | adapted
        described = (
            p for part in trained for p in _described(part, trained[part], stage, schedule)
        )
        # A frozen layer must be in eval mode too, or its BatchNorm statistics would still move.
        roots = [module for part, module in trained.items() if part != "backbone"]
        roots += learning_layers(network.backbone, frozen) if "backbone" in trained else []
        learning = {layer for root in roots for layer in root.modules()}
        norms = statistics_layers(network)
        count = max(int(statistics_share * len(norms)), statistics_share > 0)
        return cls(
            stage,
            network,
            {part: network.get_submodule(part) for part in PARTS} | dict(modules),
            [parameter for parameter in described if parameter.value not in fixed],
            schedule,
            frozen,
            roots,
            norms[count:],
            [layer for layer in norms[:count] if layer in learning],
        )

    def enter(self, phase: Phase) -> list[Parameter]:
        """Set the modes for a phase, and return the parameters that it steps."""
        for part in self.parts.values():
            part.requires_grad_(False).eval()
        for module in self.learning:
            if not module.training:
                module.train()
        for layer in self.keeping_statistics:
            layer.eval()
        stepped = [p for p in self.parameters if phase.steps is None or p.part in phase.steps]
        for parameter in stepped:
            parameter.active = parameter.value.requires_grad = True
        return stepped


def _frozen_parameters(backbone: nn.Module, stage: Stage) -> set[nn.Parameter]:
    if "backbone" not in stage.trains or stage.on_features:
        return set(backbone.parameters())
    if not isinstance(stage.depth, int):
        return set()
    return {value for early in backbone_stages(backbone)[: -stage.depth] for value in early}


def _described(
    part: str, module: nn.Module, stage: Stage, schedule: Schedule
) -> Iterator[Parameter]:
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
        yield Parameter(name, part, role, value, rate, momentum, stage.weight_decay, schedule)

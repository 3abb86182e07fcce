"""Asking the plugins about a stage as it comes up, and for what it trains besides the network."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from sfda_engine.errors import unknown
from sfda_engine.hooks.network import PARTS
from sfda_engine.hooks.stage import Stage
from sfda_engine.model.other_weights import Adapters
from sfda_engine.plugin.calls import Answer
from sfda_engine.plugin.composition import StageHooks
from sfda_engine.training.context import TrainingContext

ADAPTERS = "adapters"


@torch.no_grad()
def decided(context: TrainingContext, hooks: StageHooks) -> Stage | str:
    """The stage as `start_stage` leaves it, or a reason to skip it."""

    def relay(answer: Answer) -> dict[str, Any] | None:
        if not isinstance(answer.value, Stage | str | None):
            raise answer.hook.fault("must return a Stage, a reason to skip it, or None")
        if isinstance(answer.value, str):
            return None
        return {"context": replace(context, stage=answer.value)} if answer.value else {}

    answers = hooks["start_stage"](relay, context=context)
    return answers[-1].value if answers else context.stage


def extra_modules(
    context: TrainingContext, hooks: StageHooks, earlier: Mapping[str, Any], device: torch.device
) -> dict[str, nn.Module]:
    """One that has the name of an `earlier` one starts from its state."""
    modules: dict[str, nn.Module] = {}
    for given, hook in hooks["modules"](context=context):
        for name, module in given.items():
            if name in (*modules, *PARTS, ADAPTERS):
                raise hook.fault(f"the module name {name} is taken")
            modules[name] = module.to(device)
            if name in earlier:
                module.load_state_dict(earlier[name])
    return modules


def adapters(context: TrainingContext, hooks: StageHooks, device: torch.device) -> Adapters:
    tensors, modules = dict(context.network.named_parameters()), {}
    for given, hook in hooks[ADAPTERS](context=context):
        for name, module in given.items():
            if name not in tensors:
                raise hook.fault(str(unknown("parameter", name, tensors)))
            if name in modules:
                raise hook.fault(f"another plugin also adapts {name}")
            if context.stage.on_features and name.startswith("backbone."):
                raise hook.fault(f"{name} is in the backbone, which --depth head does not run")
            with hook.blamed():
                shape = module.to(device)(tensors[name]).shape
            if shape != tensors[name].shape:
                raise hook.fault(f"the adapter of {name} gives the shape {tuple(shape)}")
            modules[name] = module
    return Adapters(context.network, modules)

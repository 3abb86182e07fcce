"""The online protocol: one pass in a given order, predicting each batch before learning from it."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from sfda_engine.data.image_cache import Domain
from sfda_engine.errors import InputError, some
from sfda_engine.hooks.marks import SOURCE
from sfda_engine.hooks.stage import Phase, Stage
from sfda_engine.model.modes import in_mode
from sfda_engine.plugin.composition import Composition
from sfda_engine.plugin.planning import Planned
from sfda_engine.training.sampling import generator
from sfda_engine.training.step import Learner

_SEE_THE_TARGET = ("pseudo_labels", "start_stage", "modules", "adapters", "finish_stage")
"""The hooks that get an eval pass over the whole target, and can act on it."""


def make_one_pass(plan: Sequence[Planned], composition: Composition, asked: Mapping) -> None:
    """Refuse a method that could look ahead. A plugin that `handles` this promises not to."""
    adapting = [planned for planned in plan if planned.stage.name != SOURCE]
    if len(adapting) > 1:
        names = some(planned.stage.name for planned in adapting)
        raise InputError(f"online, images are seen once, and this method has the stages {names}.")
    trusted = {s.name for s in composition.selections if "online" in s.manifest.handles}
    for hook in (hook for name in _SEE_THE_TARGET for hook in composition.hooks(name)):
        if hook.plugin not in trusted:
            raise InputError(
                f"{hook.plugin} cannot run online: its hook {hook.name} sees the whole target."
            )
    for planned in adapting:
        stage = planned.stage
        if "target" not in stage.streams or stage.refresh_statistics:
            raise InputError(f"stage {stage.name} does not take the target batch by batch.")
        own = asked.get(stage.name, {})
        if str(own.get("epochs", 1)) != "1" or "steps_per_epoch" in own:
            raise InputError(f"online, {stage.name} is one pass over the images. Give no length.")
        planned.stage = stage.but(epochs=1, steps_per_epoch=None)


def arrival_order(target: Domain, order: str, seed: int) -> Tensor:
    """(n,) positions in the target."""
    if order == "listed":
        return target.rows.argsort()
    return torch.randperm(len(target), generator=generator(seed, "online"))


def in_order(stage: Stage, order: Tensor) -> Stage:
    stream = stage.streams["target"].but(rows=order, in_order=True, full_batches=False)
    streams = {**stage.streams, "target": stream}
    return stage.but(streams=streams, epochs=1, steps_per_epoch=None)


@torch.no_grad()
def predicted(learner: Learner, target: Domain, rows: Tensor) -> Tensor:
    """(n, classes) logits of plain images, as the network now is. The BatchNorm layers that learn
    normalise by this batch, as in Tent, and keep nothing of it."""
    learner.pause()
    learner.plan.enter(Phase())
    network, inputs = learner.plan.network, learner.inputs
    with in_mode(network, "statistics"), in_mode(network, "paused"):
        encoded = inputs.backbone(inputs.load(target, rows.cpu(), "none", None)())
        return network.classifier(network.neck(encoded))

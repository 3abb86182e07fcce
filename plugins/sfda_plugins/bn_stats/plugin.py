import torch
from torch import Tensor

from sfda_engine import Context, InputError, Setup, Stage, Step, Stream, hookimpl
from sfda_engine.functional import information_before_and_after
from sfda_plugins.bn_stats import BnStatsSettings

_STAGE = "bn-stats"
_BATCH, _MOST_BATCHES = 64, 8
"""Statistics settle within a few hundred images."""
_FEWEST = 16
"""With fewer images, a gain on them is chance."""
_SAMPLE = 256
"""Enough to tell a gain of `least_gain` from noise."""


class BnStats:
    def __init__(self, settings: BnStatsSettings) -> None:
        self.settings = settings

    @hookimpl
    def stages(self, setup: Setup) -> list[Stage]:
        trial, layers = self.settings.only_if_better, self.settings.layers
        if trial and setup.deepest == "head":
            return []
        if trial and setup.online:
            raise InputError("bn-stats.only_if_better looks ahead, so it cannot run online.")
        if not trial and layers < 1 and setup.deepest != "all":
            raise InputError("bn-stats.layers counts from the input, so it needs --depth all.")
        stage = Stage(
            # Online there is one pass, which it shares with any other method.
            name="adapt" if setup.online else _STAGE,
            epochs=1,
            batch_size=_BATCH,
            steps_per_epoch=min(_MOST_BATCHES, max(1, setup.sizes["target"] // _BATCH)),
            augment="none",
            trains=("backbone", "neck", "classifier"),
            depth=setup.deepest,
            batch_statistics=layers if trial or layers < 1 else None,
            optional=trial,
            passes=0.3,
        )
        return [stage]

    @hookimpl
    def start_stage(self, context: Context) -> Stage | str:
        network, trial, stage = context.network, self.settings.only_if_better, context.stage
        if stage.name != _STAGE and not context.setup.online:  # It is a guest in another's stage.
            return stage
        parts = [network.backbone] * (not stage.on_features)
        parts += [] if trial else [network.neck, network.classifier]
        if not any("running_mean" in name for part in parts for name, _ in part.named_buffers()):
            # Online, the other methods of the stage may have work all the same.
            return stage if context.setup.online else "there is no BatchNorm layer to update"
        if context.narrow and stage.batch_statistics is None:
            return "the target seems to be one class, whose statistics would only do harm"
        shown = context.sample(len(context.target.logits))
        if trial:
            if len(sample := shown[:_SAMPLE]) < _FEWEST:
                return "there are too few images to tell"
            logits = context.target.logits[sample], context.with_own_statistics(sample)
            if not self._is_better(*logits) or not context.affords(stage):
                return "the target's own statistics are no better"
            context.say("Chose the target's own statistics: they make the predictions clearer.")
        # Every batch counts alike in the statistics, so none may be short.
        stream = Stream(data="target", rows=shown, full_batches=len(shown) > stage.batch_size)
        return stage.but(streams={"target": stream})

    def _is_better(self, before: Tensor, after: Tensor) -> bool:
        was, now = information_before_and_after(before, after)
        changed = float((before.argmax(dim=1) != after.argmax(dim=1)).float().mean())
        return now > was + self.settings.least_gain * (changed < self.settings.decisive_change)

    @hookimpl
    def losses(self, step: Step) -> dict[str, Tensor]:
        with torch.no_grad():
            step.forward(mode="statistics")
        return {}

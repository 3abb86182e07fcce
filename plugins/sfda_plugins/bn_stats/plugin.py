import torch
from torch import Tensor

from sfda_engine import Context, Setup, Stage, Step, hookimpl
from sfda_engine.functional import information_maximization, is_narrow, sureness
from sfda_plugins.bn_stats import BnStatsSettings

_BATCH, _MOST_BATCHES, _SAMPLE = 64, 8, 128


def is_clearer(before: Tensor, after: Tensor, prior: Tensor | None = None) -> bool:
    """Whether (n, classes) probabilities carry more information, and have stayed about as sure.

    A target of few classes also spreads out under its own statistics, but only into guesses. With
    its (classes,) shares known as `prior`, there is no such doubt.
    """
    was, now = (-float(information_maximization(each, prior)) for each in (before, after))
    sure = sureness(after) >= sureness(before) * max(0.5, sureness(before))
    return now > was + 0.1 * abs(was) and (sure or prior is not None)


class BnStats:
    def __init__(self, settings: BnStatsSettings) -> None:
        self.settings = settings

    @hookimpl
    def stages(self, setup: Setup) -> list[Stage]:
        if self.settings.only_if_better and (
            setup.deepest == "head" or setup.sizes["target"] < _BATCH
        ):
            return []
        stage = Stage(
            name="bn-stats",
            epochs=1,
            batch_size=_BATCH,
            steps_per_epoch=min(_MOST_BATCHES, max(1, setup.sizes["target"] // _BATCH)),
            augment="none",
            trains=("backbone", "neck", "classifier"),
            depth=setup.deepest,
            optional=self.settings.only_if_better,
            passes=0.3,
        )
        return [stage]

    @hookimpl
    def start_stage(self, context: Context) -> str | None:
        network, trial = context.network, self.settings.only_if_better
        parts = [network.backbone] * (context.stage.depth != "head")
        parts += [] if trial else [network.neck, network.classifier]
        if not any("running_mean" in name for part in parts for name, _ in part.named_buffers()):
            return "there is no BatchNorm layer to update"
        if context.narrow:
            return "the target seems to be one class, whose statistics would only do harm"
        if trial:
            after = context.with_own_statistics(_SAMPLE).softmax(dim=1)
            before = context.target.probabilities[:_SAMPLE]
            # Predictions piled onto one class, of a target that is not one, are not worth keeping.
            known = context.setup.prior_given or is_narrow(context.target.logits)
            prior = context.class_prior if known else None
            if not is_clearer(before, after, prior) or not context.affords(context.stage):
                return "the target's own statistics are no better"
            context.say("Chose the target's own statistics: they make the predictions clearer.")
        return None

    @hookimpl
    def losses(self, step: Step) -> dict[str, Tensor]:
        with torch.no_grad():
            step.forward(mode="statistics")
        return {}

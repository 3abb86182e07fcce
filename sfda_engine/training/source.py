"""Supervised training of the source model, through the same hooks as any method."""

from torch import Tensor
from torch.nn import functional as F

from sfda_engine.hooks.marks import hookimpl
from sfda_engine.hooks.setup import Setup
from sfda_engine.hooks.stage import Stage
from sfda_engine.hooks.step import Step


def supervised_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """Smoothed cross-entropy of (n, classes) against (n,) classes or (n, classes) probabilities."""
    return F.cross_entropy(logits, labels, label_smoothing=0.1)


class SourceTraining:
    @hookimpl
    def stages(self, setup: Setup) -> list[Stage]:
        return [] if setup.trained else [setup.source_stage(validate_source=True)]

    @hookimpl
    def losses(self, step: Step) -> dict[str, Tensor]:
        batch = step.batch("source")
        return {"supervised": supervised_loss(step.forward(batch.inputs).logits, batch.labels)}

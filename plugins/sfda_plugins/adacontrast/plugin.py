from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from sfda_engine import Context, Setup, Stage, Step, Stream, hookimpl
from sfda_engine.functional import diversity_loss, nearest_rows, random_zoom
from sfda_plugins.adacontrast import AdaContrastSettings, maths


class AdaContrast:
    """Its banks have a row for each target image: the teacher's `features` and `scores` for a weak
    view, its `keys` for a strong one, and the `labels` that were last voted."""

    def __init__(self, settings: AdaContrastSettings) -> None:
        self.settings = settings
        self.banks: dict[str, Any] = {}
        self._fresh: dict[str, Tensor] = {}

    @hookimpl
    def state(self) -> dict[str, Any]:
        return self.banks

    @hookimpl
    def stages(self, setup: Setup) -> list[Stage]:
        stage = setup.adapt_stage(
            streams={"target": Stream(data="target", views=("crop", "strong", "strong"))},
            trains=("backbone", "neck", "classifier"),
            teacher=self.settings.teacher_momentum,
            batch_size=32,
            backbone_rate=1 if setup.small_backbone else 0.2,
            weight_decay=1e-4,
            rate_decay=0,
            cosine=True,
            passes=2,
        )
        return [stage]

    @hookimpl
    def start_stage(self, context: Context) -> None:
        units, scores = F.normalize(context.target.features, dim=1), context.target.probabilities
        self.banks.update(features=units, scores=scores.clone(), keys=units.clone())
        self.banks["labels"] = scores.argmax(dim=1)

    @hookimpl
    def losses(self, step: Step) -> dict[str, Tensor]:
        settings, banks, (weak, *strong) = self.settings, self.banks, step.batch().views
        query, key = (self._harder(view, step.progress) for view in strong)
        with torch.no_grad():
            units = F.normalize(step.forward(weak).features, dim=1)
        votes = banks["scores"][nearest_rows(units, banks["features"], settings.neighbours)].mean(1)
        labels = votes.argmax(dim=1)
        # Strong views never occur at prediction time, so they stay out of BatchNorm's statistics.
        student = step.forward(query, mode="paused")
        keys = F.normalize(step.teacher(key, mode="paused").features, dim=1)
        self._fresh = {"keys": keys, "labels": labels}

        errors = F.cross_entropy(student.logits, labels, reduction="none")
        if settings.confidence_weights:
            errors = errors * maths.confidence_weights(votes)
        queries, alike = F.normalize(student.features, dim=1), labels[:, None] == banks["labels"]
        contrast = maths.contrastive_loss(queries, keys, banks["keys"], alike, settings.temperature)
        diversity = diversity_loss(student.probabilities, step.class_prior)
        return {
            "pseudo_label": settings.pseudo_label_weight * errors.mean(),
            "contrast": settings.contrast_weight * contrast,
            "diversity": settings.diversity_weight * diversity,
        }

    def _harder(self, view: Tensor, progress: float) -> Tensor:
        view, share = random_zoom(view, self.settings.smallest_crop), self.settings.patch_mixing
        return maths.patch_mixed(view, share, progress) if share else view

    @hookimpl
    def after_step(self, step: Step) -> None:
        taught = step.teacher(mode="paused")
        fresh = {"features": F.normalize(taught.features, dim=1), "scores": taught.probabilities}
        for name, values in (self._fresh | fresh).items():
            self.banks[name][step.batch().rows] = values

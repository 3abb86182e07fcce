from collections.abc import Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn

from sfda_engine import Context, Parameter, PseudoLabels, Setup, Stage, Step, hookimpl
from sfda_engine.functional import (
    centroid_labels,
    diversity_loss,
    entropy,
    information_maximization,
)
from sfda_plugins.dipe import DipeSettings, maths

SECOND = "second_classifier"


class Dipe:
    def __init__(self, settings: DipeSettings) -> None:
        self.settings = settings
        self.memory: dict[str, Any] = {"source": {}, "velocity": {}}
        self._scores = torch.empty(0)
        self._masks: dict[str, Tensor] = {}

    @hookimpl
    def state(self) -> dict[str, Any]:
        return self.memory

    @hookimpl
    def resolved_settings(self, setup: Setup) -> dict[str, float]:
        given = self.settings.pseudo_label_weight
        return {"pseudo_label_weight": setup.by_backbone(given, small=0.1, otherwise=0.3)}

    @hookimpl
    def stages(self, setup: Setup) -> list[Stage]:
        return [setup.adapt_stage()]

    @hookimpl
    def modules(self, context: Context) -> dict[str, nn.Module]:
        if not self.settings.second_classifier_weight:
            return {}
        second = context.network.new_classifier()
        second.load_state_dict(context.network.classifier.state_dict())
        return {SECOND: second}

    @hookimpl
    def pseudo_labels(self, context: Context, labels: PseudoLabels) -> PseudoLabels:
        features = context.target.features
        classes = centroid_labels(features, labels.probabilities)
        return labels.relabelled(
            maths.corrected_labels(features, classes, self.settings.neighbours)
        )

    @hookimpl
    def losses(self, step: Step) -> dict[str, Tensor]:
        settings, outputs = self.settings, step.forward()
        weight = self.resolved_settings(step.setup)["pseudo_label_weight"]
        terms = {
            "entropy": settings.entropy_weight * entropy(outputs.probabilities).mean(),
            "diversity": settings.diversity_weight
            * diversity_loss(outputs.probabilities, step.class_prior),
            "pseudo_label": weight * step.pseudo_labels.cross_entropy(outputs.logits),
        }
        if SECOND in step.modules:
            second = step.modules[SECOND](outputs.features).softmax(dim=1)
            terms[SECOND] = settings.second_classifier_weight * information_maximization(
                second, step.class_prior
            )
        return terms

    @hookimpl
    def partition_parameters(
        self, step: Step, parameters: Sequence[Parameter]
    ) -> dict[str, Tensor]:
        climbing = maths.invariant_share(step.progress, self.settings.passive_share)
        share = self.settings.fixed_share or climbing
        ranked = {p.name: p.value for p in parameters if p.role == "weight"}
        if share == 1 or not ranked:
            return {}
        scores = self._score(ranked)
        shared = None
        if self.settings.threshold == "global":
            shared = maths.threshold(self._scores, share)
        self._masks = {
            name: score >= (maths.threshold(score.flatten(), share) if shared is None else shared)
            for name, score in scores.items()
        }
        step.figures["invariant_share"] = torch.tensor(share)
        return self._masks

    def _score(self, ranked: dict[str, nn.Parameter]) -> dict[str, Tensor]:
        """|source weight + weight|, as views of one buffer that are laid out like the weights."""
        sizes = [weight.numel() for weight in ranked.values()]
        if len(self._scores) != sum(sizes):
            self._scores = next(iter(ranked.values())).new_empty(sum(sizes))
        source, scores = self.memory["source"], {}
        for (name, weight), room in zip(ranked.items(), self._scores.split(sizes), strict=True):
            if name not in source:
                source[name] = weight.clone()
            out = room.as_strided(weight.shape, weight.stride())
            scores[name] = maths.score(source[name], weight, out)
        return scores

    @hookimpl
    def update_rule(self, step: Step, parameters: Sequence[Parameter]) -> None:
        velocities = self.memory["velocity"]
        for parameter in (p for p in parameters if p.name not in velocities):
            velocities[parameter.name] = torch.zeros_like(parameter.value)
        for (rate, momentum), alike in groupby(parameters, key=lambda p: (p.rate, p.momentum)):
            group = list(alike)
            maths.update(
                [p.value for p in group],
                [p.gradient for p in group],
                [velocities[p.name] for p in group],
                [p.active for p in group],
                rate=rate,
                momentum=momentum,
                weight_decay=group[0].weight_decay,
                nesterov=step.stage.optimizer == "nesterov",
            )

    @hookimpl
    def after_epoch(self) -> dict[str, float]:
        """A layer of small weights can be almost wholly passive, which the overall share hides."""
        return {
            f"invariant_share/{name}": mask.count_nonzero().item() / mask.numel()
            for name, mask in self._masks.items()
        }

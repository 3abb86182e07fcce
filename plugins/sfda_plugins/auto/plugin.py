import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from sfda_engine import Context, PseudoLabels, Setup, Stage, Step, Stream, during, hookimpl
from sfda_engine.functional import (
    centred_evenness,
    class_shares,
    distinct_neighbours,
    evenness,
    graph_rows,
    information_maximization,
    inverse_temperature,
    neighbour_agreement,
    neighbour_consistency,
    weighted_mean,
)
from sfda_plugins.auto import AutoSettings, head, recipes
from sfda_plugins.auto.recipes import DEEPEN

_FEWEST_CLASSES_TO_CENTRE = 4
"""With fewer, centred logits fall evenly whatever the target holds."""


class Auto:
    """After `bn-stats`, `deepen` may train the backbone, and `adapt` trains the head."""

    def __init__(self, settings: AutoSettings) -> None:
        self.settings = settings
        self._memory: dict[str, Any] = {}

    @hookimpl
    def state(self) -> dict[str, Any]:
        return self._memory

    @hookimpl
    def stages(self, setup: Setup) -> list[Stage]:
        return [*[recipes.deepen(setup)] * (setup.deepest != "head"), recipes.adapt(setup)]

    @hookimpl
    def start_stage(self, context: Context) -> Stage | str:
        return (self._start_deepen if context.stage.name == DEEPEN else self._start_head)(context)

    def _start_deepen(self, context: Context) -> Stage | str:
        if obstacle := self._against_depth(context):
            return _leave_backbone(context, obstacle)
        labels, stage = context.pseudo_labels(), _without_blanks(context)
        if obstacle := self._too_few(context, labels) or self._settled(context, labels):
            return _leave_backbone(context, obstacle)
        distinct = labels.classes[~context.blank][self._memory["distinct"]]
        consistency = neighbour_consistency(distinct, self._memory["neighbours"])
        if consistency < self.settings.consistent_from:
            return _leave_backbone(context, "even classes do not fit the target's clusters")
        # Copies of an image add nothing to learn, so they do not lengthen an epoch.
        steps = math.ceil(float(labels.weights.sum()) / stage.batch_size)
        stage = stage.but(steps_per_epoch=stage.steps_per_epoch or steps)
        if not context.affords(stage.but(epochs=1)):
            return _leave_backbone(context, "the budget is too short")
        context.say(
            "Chose to train the backbone: the target is far off, and its classes seem even."
        )
        return stage

    def _start_head(self, context: Context) -> Stage | str:
        labels, untouched = context.pseudo_labels(), set(context.finished) <= {"source"}
        # A model that has changed still needs its temperature, however settled its labels.
        obstacle = self._too_few(context, labels) or (untouched and self._settled(context, labels))
        return obstacle or _without_blanks(context)

    def _against_depth(self, context: Context) -> str | None:
        """Training every layer spreads the images over every class, so it needs even ones."""
        settings, setup = self.settings, context.setup
        logits, shifted = context.target.logits[~context.blank], _bias_is_the_shifts(context)
        biased = evenness(class_shares(logits.argmax(dim=1), setup.classes)) < settings.biased_below
        # A digit net starts from random weights, so its features suit nothing but its source.
        if not ((shifted and biased) or setup.small_backbone):
            if setup.deepest != "all" and not shifted:
                return f"--depth {setup.deepest} freezes the layers whose statistics show a shift"
            return "nothing shows that they need training"
        if setup.prior_given:
            even = evenness(context.class_prior) >= settings.even_from
        else:
            even = not biased or (shifted and centred_evenness(logits) >= settings.even_from)
        return None if even else "the classes may be uneven"

    def _too_few(self, context: Context, labels: PseudoLabels) -> str | None:
        classes = context.target.logits.argmax(dim=1)[~context.blank].unique()
        each = float(labels.weights.sum()) / len(classes)
        if each < self.settings.fewest_per_class:
            return f"about {each:.0f} distinct images a class are too few to learn from"
        return None

    def _settled(self, context: Context, labels: PseudoLabels) -> str | None:
        changed = labels.classes != context.target.logits.argmax(dim=1)
        if weighted_mean(changed.float(), labels.weights) < self.settings.settled_below:
            return "the model's labels already follow the target's clusters"
        return None

    @hookimpl
    def pseudo_labels(self, context: Context, labels: PseudoLabels) -> PseudoLabels:
        """What `propagation` starts from."""
        logits = context.target.logits
        if "untrained" not in self._memory:
            rows = slice(graph_rows(context.setup.classes))
            shown = context.backbone_features()[rows][~context.blank[rows]]
            self._memory["distinct"], self._memory["neighbours"] = distinct_neighbours(shown)
            self._memory["untrained"] = logits[rows].clone()
        if context.stage.name != DEEPEN:
            # A head that relabelled its own features would only entrench its errors.
            logits = self._memory.setdefault("head", logits)
        elif _bias_is_the_shifts(context):
            logits = logits - logits[~context.blank].mean(dim=0)
        return PseudoLabels(logits.softmax(dim=1), labels.weights)

    @hookimpl
    def losses(self, step: Step) -> dict[str, Tensor]:
        outputs, labels = step.forward(), step.pseudo_labels
        errors = F.cross_entropy(outputs.logits, labels.probabilities, reduction="none")
        terms = {"pseudo_label": weighted_mean(errors, labels.weights)}
        if step.stage.name == DEEPEN:
            prior = step.class_prior if step.setup.prior_given else None
            terms["information"] = information_maximization(outputs.probabilities, prior)
        return terms

    @hookimpl
    @during(stage="adapt")
    def finish_stage(self, context: Context, labels: PseudoLabels) -> None:
        """Add the target's own discriminant to the last layer, and set that one's temperature."""
        network, rows = context.network, slice(graph_rows(context.setup.classes))
        *hidden, layer = *network.neck, *network.classifier
        if not isinstance(layer, nn.Linear):
            context.say("The head does not end in a linear layer, so it is not calibrated.")
            return
        features = nn.Sequential(*hidden)(context.backbone_features()[rows])
        blank, untrained = context.blank[rows], self._memory["untrained"]
        inputs, weights = head.with_ones(features), head.weights_of(layer)
        shown, shrinkage = inputs[~blank], self.settings.shrinkage

        soft = (labels.probabilities * labels.weights[:, None])[rows]
        added = head.linear_discriminant(features, soft, shrinkage)
        scale = head.spread(shown @ weights.T) / head.spread(shown @ added.T)
        # Uneven labels may be right, or one class may have swallowed others: they count for less.
        scale *= self.settings.discriminant_weight * evenness(F.normalize(soft.sum(0), 1, 0)) ** 0.5

        # A discriminant is surer of the images that it was fitted to than of new ones.
        distinct = (~blank).nonzero()[:, 0][self._memory["distinct"]]
        held_out = head.held_out_logits(
            features[distinct], labels.probabilities[distinct], shrinkage
        )
        as_if_new = inputs[distinct] @ weights.T + scale * held_out
        weights = weights + scale * added
        final = (inputs[distinct] @ weights.T).argmax(dim=1)
        confidence = self._deserved_confidence(context, final, untrained[distinct])
        weights *= inverse_temperature(as_if_new, confidence)

        wanted = torch.where(blank[:, None], head.doubtful(untrained), inputs @ weights.T)
        head.assign(layer, weights, inputs, wanted)

    def _deserved_confidence(self, context: Context, labels: Tensor, untrained: Tensor) -> float:
        """How far the model from before any training, with its (m, classes) logits for the
        distinct images, bears out their final (m,) labels."""
        neighbours = self._memory["neighbours"]
        among_neighbours = neighbour_agreement(labels, neighbours)
        if DEEPEN in context.finished:  # That was chosen because those logits were poor.
            return among_neighbours
        believed = untrained.softmax(dim=1).gather(1, labels[:, None]).mean()
        seconded = (untrained.argmax(dim=1)[neighbours] == labels[:, None]).float().mean()
        return (among_neighbours + float(believed) + float(seconded)) / 3


def _bias_is_the_shifts(context: Context) -> bool:
    """Whether a shift has shown itself, so that it may explain a lean towards some classes."""
    setup = context.setup
    checkable = setup.prior_given or setup.classes >= _FEWEST_CLASSES_TO_CENTRE
    return checkable and "bn-stats" in context.finished


def _leave_backbone(context: Context, why: str) -> str:
    context.say(f"Left the backbone's weights alone: {why}.")
    return ""


def _without_blanks(context: Context) -> Stage:
    shown = Stream(data="target", rows=(~context.blank).nonzero()[:, 0])
    return context.stage.but(streams={**context.stage.streams, "target": shown})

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
    even_shares,
    evenness,
    graph_rows,
    information_maximization,
    inverse_temperature,
    neighbour_agreement,
    neighbour_consistency,
    weighted_mean,
)
from sfda_plugins.auto import AutoSettings, head, recipes
from sfda_plugins.auto.recipes import DEEPEN, is_informed

_FEWEST_CLASSES_TO_CENTRE = 4
"""With fewer, centred logits fall evenly whatever the target holds."""
_TRUE_LABEL_COUNTS = 3
"""As so many pseudo-labels, in the class shares."""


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
        """It trains towards even classes if a shift has biased the model, and otherwise towards the
        shares that a head's labels would have."""
        setup, stage, informed = context.setup, _without_blanks(context), is_informed(context.setup)
        if not informed and (obstacle := self._against_depth(context)):
            return _leave_backbone(context, obstacle)
        self._memory["even"] = even = not informed and self._is_biased(context)
        if even:
            context.assume_prior(even_shares(setup.classes, context.target.logits.device))
        labels = context.pseudo_labels(stage if even else stage.but(depth="head"))
        if obstacle := (self._against_learning if informed else self._against_guessing)(
            context, labels
        ):
            return _leave_backbone(context, obstacle)
        # Copies of an image add nothing to learn, so they do not lengthen an epoch.
        steps = math.ceil(float(labels.weights.sum()) / stage.batch_size)
        stage = stage.but(steps_per_epoch=stage.steps_per_epoch or steps)
        if not context.affords(stage.but(epochs=1)):
            return _leave_backbone(context, "the budget is too short")
        why = "a head alone cannot learn its labels" if informed else "the target is far off"
        context.say(f"Chose to train the backbone: {why}{', and its classes seem even' * even}.")
        if not even:
            context.assume_prior(_shares(context, labels))
        return stage

    def _start_head(self, context: Context) -> Stage | str:
        if "labeled_target" in context.setup.sizes:
            return _without_blanks(context)
        labels, untouched = context.pseudo_labels(), set(context.finished) <= {"source"}
        # A model that has changed still needs its temperature, however settled its labels.
        obstacle = not context.setup.guided and self._too_few(context, labels)
        return (
            obstacle or (untouched and self._settled(context, labels)) or _without_blanks(context)
        )

    def _is_biased(self, context: Context) -> bool:
        labels = context.target.logits[~context.blank].argmax(dim=1)
        return evenness(class_shares(labels, context.setup.classes)) < self.settings.biased_below

    def _against_guessing(self, context: Context, labels: PseudoLabels) -> str | None:
        fewest = None if self._memory["even"] else self.settings.fewest_to_relearn
        if obstacle := self._too_few(context, labels, fewest) or self._settled(context, labels):
            return obstacle
        distinct = labels.classes[~context.blank][self._memory["distinct"]]
        consistency = neighbour_consistency(distinct, self._memory["neighbours"])
        fits = consistency >= self.settings.consistent_from
        return None if fits else "its labels do not fit the target's clusters"

    def _against_learning(self, context: Context, labels: PseudoLabels) -> str | None:
        if obstacle := self._too_few(context, labels):
            return obstacle
        rows = (~context.blank).nonzero()[:, 0][self._memory["distinct"]]
        features, wanted = context.backbone_features()[rows], labels.probabilities[rows]
        held_out = head.held_out_logits(features, wanted, self.settings.shrinkage)
        learnt = float((held_out.argmax(dim=1) == wanted.argmax(dim=1)).float().mean())
        enough = learnt >= self.settings.learnable_from
        return f"a head alone learns {learnt:.0%} of the labels" if enough else None

    def _against_depth(self, context: Context) -> str | None:
        """Training every layer spreads the images over every class, so it needs even ones."""
        settings, setup = self.settings, context.setup
        logits, shifted = context.target.logits[~context.blank], _bias_is_the_shifts(context)
        biased = self._is_biased(context)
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

    def _too_few(
        self, context: Context, labels: PseudoLabels, fewest: float | None = None
    ) -> str | None:
        classes = context.target.logits.argmax(dim=1)[~context.blank].unique()
        each = float(labels.weights.sum()) / len(classes)
        if each < (self.settings.fewest_per_class if fewest is None else fewest):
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
        elif self._memory["even"] and _bias_is_the_shifts(context):
            logits = logits - logits[~context.blank].mean(dim=0)
        return PseudoLabels(logits.softmax(dim=1), labels.weights)

    @hookimpl
    def losses(self, step: Step) -> dict[str, Tensor]:
        labels, size = step.pseudo_labels, len(step.batch().rows)
        if "labeled_target" in step.stage.streams:
            # In one pass, as a few images alone would give BatchNorm poor statistics.
            known = step.batch("labeled_target")
            logits = step.forward(torch.cat([step.batch().inputs, known.inputs])).logits
            labels = _joined(labels, known.labels)
        else:
            logits = step.forward().logits
        errors = F.cross_entropy(logits, labels.probabilities, reduction="none")
        terms = {"pseudo_label": weighted_mean(errors, labels.weights)}
        if step.stage.name == DEEPEN:
            probabilities = logits[:size].softmax(dim=1)
            terms["information"] = information_maximization(probabilities, step.class_prior)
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

        taught, taught_on = PseudoLabels(labels.probabilities[rows], labels.weights[rows]), features
        if "labeled_target" in context.setup.sizes:
            outputs, truth = context.evaluate("labeled_target")
            taught_on = torch.cat([features, nn.Sequential(*hidden)(outputs.backbone)])
            taught = _joined(taught, truth)
        soft = taught.probabilities * taught.weights[:, None]
        added = head.linear_discriminant(taught_on, soft, shrinkage)
        scale = head.spread(shown @ weights.T) / head.spread(shown @ added.T)
        scale *= self.settings.discriminant_weight
        if not is_informed(context.setup):
            # Uneven labels count for less, as one class may have swallowed others.
            scale *= evenness(F.normalize(soft.sum(0), 1, 0)) ** 0.5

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
        if DEEPEN in context.finished or is_informed(context.setup):  # Those were outvoted.
            return among_neighbours
        believed = untrained.softmax(dim=1).gather(1, labels[:, None]).mean()
        seconded = (untrained.argmax(dim=1)[neighbours] == labels[:, None]).float().mean()
        return (among_neighbours + float(believed) + float(seconded)) / 3


def _shares(context: Context, labels: PseudoLabels) -> Tensor:
    """(classes,) among the pseudo-labels and any true ones, which keep a rare class alive."""
    counts = labels.weights @ labels.probabilities
    if "labeled_target" in context.setup.sizes:
        truth = context.evaluate("labeled_target")[1]
        counts = counts + _TRUE_LABEL_COUNTS * truth.bincount(minlength=len(counts))
    return counts / counts.sum()


def _joined(labels: PseudoLabels, truth: Tensor) -> PseudoLabels:
    """With (m,) true labels after them."""
    known = F.one_hot(truth, labels.probabilities.shape[1]).to(labels.probabilities)
    return PseudoLabels(
        torch.cat([labels.probabilities, known]), F.pad(labels.weights, (0, len(truth)), value=1)
    )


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

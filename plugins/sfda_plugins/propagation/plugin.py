from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from sfda_engine import Context, PseudoLabels, hookimpl
from sfda_engine.functional import (
    graph_embedding,
    graph_rows,
    group_means,
    known_labels,
    merged_duplicates,
    name_evidence,
    nearest_rows,
    propagated,
    softened,
    trust_in_names,
    with_known_labels,
)
from sfda_plugins.propagation import PropagationSettings
from sfda_plugins.propagation.balance import (
    evidence_from_clusters,
    evidence_from_logits,
    most_evidence,
)

_OWN_CONFIDENCE = 0.8
"""A saturated model's second choices must still get some of `doubt`."""
_MODEL_BESIDE_NAMES = 0.5
"""The exponent of its softened probabilities: a trusted guide is the better of the two."""
_NAMES_BESIDE_GRAPH = 0.5
"""Trusted names are about as good as the graph, and err on other images."""
_CENTROID_SHARPNESS = 20
"""On a cosine, in a guide's features. Centroids mend small clusters that are wrong whole."""
_NAMES_SHOWN = 10


class Propagation:
    def __init__(self, settings: PropagationSettings) -> None:
        self.settings = settings
        self._first: tuple[tuple, Tensor, PseudoLabels] | None = None
        self._memory: dict[str, Any] = {}

    @hookimpl
    def state(self) -> dict[str, Any]:
        return self._memory

    @hookimpl
    def pseudo_labels(self, context: Context, labels: PseudoLabels) -> PseudoLabels:
        # A plugin may look at the labels to decide on a stage, whose first epoch then asks again.
        # No snapshot falls between the two, so a resumed run does the same.
        stage, given = (
            (context.stage.name, context.stage.on_features, context.prior_settled),
            labels.probabilities,
        )
        first, self._first = self._first, None
        if first and not context.epoch and first[0] == stage and first[1].equal(given):
            smooth = first[2]
        else:
            smooth = self._smoothed(context, given)
            self._first = None if context.epoch else (stage, given, smooth)
        return PseudoLabels(smooth.probabilities.clone(), smooth.weights * labels.weights)

    def _smoothed(self, context: Context, probabilities: Tensor) -> PseudoLabels:
        """Near-duplicates are one node of the graph, and share one image's weight. Blank frames
        weigh nothing. Past the graph's size, an image follows its nearest nodes."""
        shown, size = (~context.blank).nonzero()[:, 0], graph_rows(context.setup.classes)
        inside, outside = shown[:size], shown[size:]
        logits = self._with_names(context, probabilities.clamp_min(1e-30).log())[inside]
        features, guide = context.backbone_features()[shown], context.guide
        guide, truth = None if guide is None else guide[shown], shown[:0]
        if "labeled_target" in context.setup.sizes:
            # They come last, so that one that is also in the target joins its own node.
            outputs, truth = context.evaluate("labeled_target")
            assert outputs.backbone is not None
            features, truth = torch.cat([features, outputs.backbone[:size]]), truth[:size]
            logits = torch.cat([logits, outputs.logits[:size].log_softmax(dim=1)])
            if guide is not None and (more := context.guide_features("labeled_target")) is not None:
                guide = torch.cat([guide, more[:size]])
        units = self._embedded(features, guide)
        nodes, groups = merged_duplicates(torch.cat([units[: len(inside)], units[len(shown) :]]))
        logits, (groups, labelled) = (
            group_means(logits, groups),
            groups.split([len(inside), len(truth)]),
        )
        labels = self._node_labels(context, nodes, logits)
        if trust := self._memory.get("trust"):
            labels = labels.lerp(logits.softmax(dim=1), _NAMES_BESIDE_GRAPH * trust)
        elif guide is not None:
            votes = _CENTROID_SHARPNESS * nodes @ F.normalize(labels.T @ nodes, dim=1).T
            labels = self._node_labels(context, nodes, _softened_logits(logits) + votes)
        if len(truth):
            known = known_labels(truth, labelled, len(nodes), context.setup.classes)
            labels = self._corrected(context, nodes, logits, known, labels)

        weights = 1 / groups.bincount(minlength=len(nodes)).clamp_min(1)
        smooth = PseudoLabels(probabilities.clone(), probabilities.new_zeros(len(probabilities)))
        smooth.probabilities[inside], smooth.weights[inside] = labels[groups], weights[groups]
        if len(outside):
            nearest = nearest_rows(units[size : len(shown)], nodes, self.settings.neighbours)
            smooth.probabilities[outside] = F.embedding_bag(nearest, labels)
            smooth.weights[outside] = weights[nearest[:, 0]]
        return smooth

    def _embedded(self, features: Tensor, guide: Tensor | None) -> Tensor:
        # The backbone's features, since the neck has learnt to keep only what the source needed.
        units = graph_embedding(features)
        if guide is None:
            return units
        both = [graph_embedding(guide), self.settings.own_weight * units]
        return F.normalize(torch.cat(both, dim=1), dim=1)

    def _with_names(self, context: Context, logits: Tensor) -> Tensor:
        if (scores := context.guide_scores) is None or not self.settings.read_names:
            return logits
        if "trust" not in self._memory:  # Once, as a model that has learnt the names must agree.
            rows = context.sample(graph_rows(context.setup.classes))
            trust, usable = trust_in_names(scores[rows], logits[rows])
            self._memory.update(trust=trust, usable=usable)
            context.say(_trust_in_words(trust, usable, context.setup.class_names))
        if not (trust := self._memory["trust"]):
            return logits
        own = logits.lerp(_MODEL_BESIDE_NAMES * _softened_logits(logits), trust)
        return own + name_evidence(scores, trust, self._memory["usable"])

    def _neighbours(self, context: Context) -> int:
        """A guide's graph is cleaner, and bears more."""
        return self.settings.neighbours * (1 if context.guide is None else 2)

    def _prior(self, context: Context) -> Tensor | None:
        """Left to find its own prior on features that are still learning, it lets classes die."""
        settled = context.prior_settled or not context.stage.on_features
        return context.class_prior if settled else None

    def _node_labels(self, context: Context, nodes: Tensor, logits: Tensor) -> Tensor:
        """A gentle pass, and then one as firm as the evidence for even classes allows."""
        settings, prior = self.settings, self._prior(context)

        def pulled(start: Tensor, firmness: float) -> Tensor:
            strength = settings.gentle + firmness * (settings.firm - settings.gentle)
            labels = propagated(
                nodes, start.softmax(1), prior, self._neighbours(context), strength=strength
            )
            return labels.lerp(softened(start, _OWN_CONFIDENCE), settings.doubt * (1 - firmness))

        if prior is not None:
            return pulled(
                logits, 1 if context.setup.prior_given else most_evidence(logits.shape[1])
            )
        gentle, from_logits = pulled(logits, 0), evidence_from_logits(logits)
        if not from_logits:
            return gentle
        from_clusters = evidence_from_clusters(gentle.argmax(dim=1), logits.shape[1])
        # As far as the classes are even, a mean logit is the shift's bias and not their frequency.
        bias = from_logits * max(from_clusters, settings.unconfirmed_bias) * logits.mean(dim=0)
        return pulled(logits - bias, from_logits * from_clusters)

    def _corrected(
        self, context: Context, nodes: Tensor, logits: Tensor, known: Tensor, without: Tensor
    ) -> Tensor:
        settings, prior = self.settings, self._prior(context)
        if prior is not None:
            return with_known_labels(
                nodes, logits, known, without, prior, self._neighbours(context), settings.firm
            )
        # The labels tell which classes are common, so a mean logit is taken for the shift's bias.
        centred = logits - logits.mean(dim=0)
        return with_known_labels(nodes, centred, known, without, None, self._neighbours(context))


def _softened_logits(logits: Tensor) -> Tensor:
    return softened(logits).clamp_min(1e-30).log()


def _trust_in_words(trust: float, usable: Tensor, names: Sequence[str]) -> str:
    if not trust:
        return (
            "Left out the guide's reading of the class names: it does not bear out the model's. "
            "--class-descriptions can say what each class looks like."
        )
    unread = [name for name, used in zip(names, usable.tolist(), strict=True) if not used]
    listed = ", ".join(unread[:_NAMES_SHOWN]) + " and others" * (len(unread) > _NAMES_SHOWN)
    but = f", but for {listed}" * bool(unread)
    return f"Trusted the guide's reading of the class names at {trust:.0%}{but}."

import torch
from torch import Tensor
from torch.nn import functional as F

from sfda_engine import Context, PseudoLabels, hookimpl
from sfda_engine.functional import (
    first_duplicates,
    graph_embedding,
    graph_rows,
    group_means,
    nearest_rows,
    propagated,
    softened,
)
from sfda_plugins.propagation import PropagationSettings
from sfda_plugins.propagation.balance import (
    evidence_from_clusters,
    evidence_from_logits,
    most_evidence,
)

_OWN_CONFIDENCE = 0.8
"""A saturated model's second choices must still get some of `doubt`."""


class Propagation:
    def __init__(self, settings: PropagationSettings) -> None:
        self.settings = settings
        self._first: tuple[tuple, Tensor, PseudoLabels] | None = None

    @hookimpl
    def pseudo_labels(self, context: Context, labels: PseudoLabels) -> PseudoLabels:
        # A plugin may look at the labels to decide on a stage, whose first epoch then asks again.
        # No snapshot falls between the two, so a resumed run does the same.
        stage, given = (context.stage.name, context.stage.on_features), labels.probabilities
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
        shown = (~context.blank).nonzero()[:, 0]
        units, size = self._embedded(context, shown), graph_rows(context.setup.classes)
        groups = first_duplicates(units[:size]).unique(return_inverse=True)[1]
        nodes = F.normalize(group_means(units[:size], groups), dim=1)
        logits = group_means(probabilities[shown[:size]].clamp_min(1e-30).log(), groups)
        labels, weights = self._node_labels(context, nodes, logits), 1 / groups.bincount()

        smooth = PseudoLabels(probabilities.clone(), probabilities.new_zeros(len(probabilities)))
        inside, outside = shown[:size], shown[size:]
        smooth.probabilities[inside], smooth.weights[inside] = labels[groups], weights[groups]
        if len(outside):
            nearest = nearest_rows(units[size:], nodes, self.settings.neighbours)
            smooth.probabilities[outside] = F.embedding_bag(nearest, labels)
            smooth.weights[outside] = weights[nearest[:, 0]]
        return smooth

    def _embedded(self, context: Context, rows: Tensor) -> Tensor:
        # The backbone's features, since the neck has learnt to keep only what the source needed.
        units = graph_embedding(context.backbone_features()[rows])
        if context.guide is None:
            return units
        both = [graph_embedding(context.guide[rows]), self.settings.own_weight * units]
        return F.normalize(torch.cat(both, dim=1), dim=1)

    def _node_labels(self, context: Context, nodes: Tensor, logits: Tensor) -> Tensor:
        """A gentle pass, and then one as firm as the evidence for even classes allows."""
        settings, deep = self.settings, not context.stage.on_features
        settled = context.setup.prior_given or (deep and not settings.even_when_deep)
        prior = context.class_prior if settled else None

        def pulled(start: Tensor, firmness: float) -> Tensor:
            strength = settings.gentle + firmness * (settings.firm - settings.gentle)
            labels = propagated(
                nodes, start.softmax(1), prior, settings.neighbours, strength=strength
            )
            return labels.lerp(softened(start, _OWN_CONFIDENCE), settings.doubt * (1 - firmness))

        # Left to find its own prior on features that are still learning, it lets classes die.
        if settled or deep:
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

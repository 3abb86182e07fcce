import torch
from torch import Tensor
from torch.nn import functional as F

from sfda_engine import Context, PseudoLabels, hookimpl
from sfda_engine.functional import graph_embedding, propagated
from sfda_plugins.propagation import PropagationSettings

_OWN_WEIGHT_BESIDE_A_GUIDE = 0.5


class Propagation:
    def __init__(self, settings: PropagationSettings) -> None:
        self.settings = settings
        self._first: tuple[tuple, Tensor, Tensor] | None = None

    @hookimpl
    def pseudo_labels(self, context: Context, labels: PseudoLabels) -> PseudoLabels:
        # A plugin may look at the labels to decide on a stage, whose first epoch then asks again.
        # No snapshot falls between the two, so a resumed run does the same.
        stage, given = (context.stage.name, context.stage.depth == "head"), labels.probabilities
        first, self._first = self._first, None
        if first and not context.epoch and first[0] == stage and first[1] is given:
            return PseudoLabels(first[2], labels.weights)
        smooth = self._smoothed(context, given)
        if not context.epoch:
            self._first = stage, given, smooth.clone()
        return PseudoLabels(smooth, labels.weights)

    def _smoothed(self, context: Context, probabilities: Tensor) -> Tensor:
        # The backbone's features, since the neck has learnt to keep only what the source needed.
        units = graph_embedding(context.backbone_features())
        if context.guide is not None:
            both = [graph_embedding(context.guide), _OWN_WEIGHT_BESIDE_A_GUIDE * units]
            units = F.normalize(torch.cat(both, dim=1), dim=1)
        # Left to find its own shares on features that are still learning, it lets classes die.
        settled = context.setup.prior_given or context.stage.depth != "head"
        prior = context.class_prior if settled else None
        return propagated(units, probabilities, prior, self.settings.neighbours)

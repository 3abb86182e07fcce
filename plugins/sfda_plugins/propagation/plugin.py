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
        self._last: tuple[tuple[str, int], Tensor, Tensor] | None = None

    @hookimpl
    def pseudo_labels(self, context: Context, labels: PseudoLabels) -> PseudoLabels:
        # A plugin may look at the labels to decide on a stage, whose first epoch then asks again.
        place, given = (context.stage.name, context.epoch), labels.probabilities
        if self._last is None or self._last[0] != place or self._last[1] is not given:
            self._last = place, given, self._smoothed(context, given)
        return PseudoLabels(self._last[2], labels.weights)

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

import torch
from torch.nn import functional as F

from sfda_engine import Context, PseudoLabels, hookimpl
from sfda_engine.functional import graph_embedding, propagated
from sfda_plugins.propagation import PropagationSettings

_OWN_WEIGHT_BESIDE_A_GUIDE = 0.5


class Propagation:
    def __init__(self, settings: PropagationSettings) -> None:
        self.settings = settings

    @hookimpl
    def pseudo_labels(self, context: Context, labels: PseudoLabels) -> PseudoLabels:
        # The backbone's features, since the neck has learnt to keep only what the source needed.
        units = graph_embedding(context.backbone_features())
        if context.guide is not None:
            both = [graph_embedding(context.guide), _OWN_WEIGHT_BESIDE_A_GUIDE * units]
            units = F.normalize(torch.cat(both, dim=1), dim=1)
        # Left to find its own shares on features that are still learning, it lets classes die.
        settled = context.setup.prior_given or context.stage.depth != "head"
        prior = context.class_prior if settled else None
        smooth = propagated(units, labels.probabilities, prior, self.settings.neighbours)
        return PseudoLabels(smooth, labels.weights)

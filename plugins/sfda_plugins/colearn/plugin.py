import torch
from torch import Tensor
from torch.nn import functional as F

from sfda_engine import Context, PseudoLabels, Setup, Stage, Step, hookimpl
from sfda_engine.functional import centroids, with_bias_unit
from sfda_plugins.colearn import ColearnSettings


def guide_probabilities(features: Tensor, probabilities: Tensor, temperature: float) -> Tensor:
    """(n, classes) from the cosines of (n, width) features to their weighted class centroids."""
    units = with_bias_unit(features)
    return (units @ F.normalize(centroids(units, probabilities), dim=1).T / temperature).softmax(1)


def joint_labels(own: Tensor, guided: Tensor, confidence: float) -> tuple[Tensor, Tensor]:
    """(n,) classes from two (n, classes) probabilities, and a (n,) mask of those that count."""
    (own_top, own_class), (guided_top, guided_class) = own.max(dim=1), guided.max(dim=1)
    own_sure, guided_sure = own_top > confidence, guided_top > confidence
    counted = (own_class == guided_class) | (own_sure != guided_sure)
    return torch.where(own_sure, own_class, guided_class), counted


class Colearn:
    def __init__(self, settings: ColearnSettings) -> None:
        self.settings = settings

    @hookimpl
    def stages(self, setup: Setup) -> list[Stage]:
        stage = setup.adapt_stage(
            batch_size=50,
            optimizer="sgd",
            momentum=0,
            weight_decay=0,
            backbone_rate=1,
            rate_decay=0,
            rate_drop=2 / 3,
            augment="strong" if setup.input_shape[1] > 64 else "crop",
            trains=("neck",) if setup.depth == "head" else ("backbone",),
        )
        return [stage]

    @hookimpl
    def pseudo_labels(self, context: Context, labels: PseudoLabels) -> PseudoLabels:
        assert context.guide is not None
        own, settings = labels.probabilities, self.settings
        guided = guide_probabilities(context.guide, own, settings.temperature)
        classes, counted = joint_labels(own, guided, settings.confidence)
        return PseudoLabels(own, labels.weights * counted).relabelled(classes)

    @hookimpl
    def losses(self, step: Step) -> dict[str, Tensor]:
        return {"pseudo_label": step.pseudo_labels.cross_entropy(step.forward().logits)}

from torch import Tensor
from torch.nn import functional as F

from sfda_engine import Context, PseudoLabels, Setup, Stage, Step, Stream, hookimpl
from sfda_engine.functional import centroid_labels, diversity_loss, entropy, weighted_mean
from sfda_plugins.shot import ShotSettings


class Shot:
    def __init__(self, settings: ShotSettings) -> None:
        self.settings = settings

    @hookimpl
    def resolved_settings(self, setup: Setup) -> dict[str, float]:
        given = self.settings.pseudo_label_weight
        return {"pseudo_label_weight": setup.by_backbone(given, small=0.1, otherwise=0.3)}

    @hookimpl
    def stages(self, setup: Setup) -> list[Stage]:
        if "labeled_target" not in setup.sizes:
            return [setup.adapt_stage()]
        streams = {
            "target": Stream(data="target"),
            "labeled_target": Stream(data="labeled_target", full_batches=True),
        }
        return [setup.adapt_stage(streams=streams, batch_size=32)]

    @hookimpl
    def pseudo_labels(self, context: Context, labels: PseudoLabels) -> PseudoLabels:
        anchors = None
        if "labeled_target" in context.setup.sizes:
            outputs, truth = context.evaluate("labeled_target")
            anchors = outputs.features, truth
        # In an open set, images of unknown classes come with no weight and are not clustered.
        known = labels.weights > 0 if context.setup.open_set else slice(None)
        classes = labels.classes
        classes[known] = centroid_labels(
            context.target.features[known],
            labels.probabilities[known],
            min_class_size=self.settings.min_class_size,
            anchors=anchors,
        )
        return labels.relabelled(classes)

    @hookimpl
    def losses(self, step: Step) -> dict[str, Tensor]:
        settings, labels = self.settings, step.pseudo_labels
        if step.setup.open_set and not labels.weights.any():
            return {}
        outputs = step.forward()
        entropies = entropy(outputs.probabilities)
        known = (
            weighted_mean(entropies, labels.weights) if step.setup.open_set else entropies.mean()
        )
        terms = {
            "entropy": settings.entropy_weight * known,
            "diversity": settings.diversity_weight
            * diversity_loss(outputs.probabilities, step.class_prior),
        }
        weight = self.resolved_settings(step.setup)["pseudo_label_weight"]
        if weight and step.epoch >= settings.pseudo_label_delay:
            terms["pseudo_label"] = weight * labels.cross_entropy(outputs.logits)
        if "labeled_target" in step.setup.sizes:
            batch = step.batch("labeled_target")
            logits = step.forward(batch.inputs).logits
            loss = F.cross_entropy(logits, batch.labels, label_smoothing=0.1)
            terms["labeled"] = settings.labeled_weight * loss
        return terms

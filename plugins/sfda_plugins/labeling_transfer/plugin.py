import torch
from torch import Tensor
from torch.nn import functional as F

from sfda_engine import Context, Setup, Stage, Step, Stream, hookimpl
from sfda_engine.functional import entropy, unknown_threshold
from sfda_plugins.labeling_transfer import LabelingTransferSettings, maths


class LabelingTransfer:
    def __init__(self, settings: LabelingTransferSettings) -> None:
        self.settings = settings

    @hookimpl
    def resolved_settings(self, setup: Setup) -> dict[str, float]:
        given = self.settings.mix_strength
        return {"mix_strength": setup.by_backbone(given, small=0.1, otherwise=0.75)}

    @hookimpl
    def stages(self, setup: Setup) -> list[Stage]:
        stage = Stage(
            name="labeling-transfer",
            epochs=setup.epochs_to_see(60_000, at_most=10),
            batch_size=36,
            backbone_rate=0.1,
            trains=("backbone", "neck", "classifier"),
            passes=2.6,
        )
        return [stage]

    @hookimpl
    def start_stage(self, context: Context) -> Stage | str:
        probabilities = context.target.probabilities
        entropies, classes = entropy(probabilities), probabilities.argmax(dim=1)
        rows = torch.arange(len(classes), device=classes.device)
        if context.setup.open_set:
            rows = rows[entropies <= unknown_threshold(probabilities)]
        chosen = maths.confident_rows(entropies[rows], classes[rows])
        sure, unsure = rows[chosen], rows[~chosen]
        size = min(context.stage.batch_size, len(sure), len(unsure))
        if size < 2:
            return f"{len(sure)} images are confident and {len(unsure)} not; each side needs two"
        streams = {
            "confident": Stream(data="target", rows=sure, labels=classes[sure], full_batches=True),
            "uncertain": Stream(data="target", rows=unsure, views=2, full_batches=True),
        }
        if given := context.setup.sizes.get("labeled_target"):
            share = given / (given + len(sure))
            streams["labeled_target"] = Stream(
                data="labeled_target", scale=share, full_batches=True
            )
        if self.settings.new_classifier:
            classifier = context.network.classifier
            classifier.load_state_dict(context.network.new_classifier().state_dict())
        return context.stage.but(streams=streams, batch_size=size)

    @hookimpl
    def losses(self, step: Step) -> dict[str, Tensor]:
        size, views = step.stage.batch_size, step.batch("uncertain").views
        # True labels, if there are any, take their share of the labelled rows.
        taught = [step.batch(n) for n in ("labeled_target", "confident") if n in step.stage.streams]
        labels = torch.cat([batch.labels for batch in taught])[:size]
        with torch.no_grad():
            guessed = maths.guess(*(step.forward(view).probabilities for view in views))
        inputs = torch.cat([torch.cat([batch.inputs for batch in taught])[:size], *views])
        targets = torch.cat([F.one_hot(labels, step.setup.classes).to(guessed), guessed, guessed])

        strength = self.resolved_settings(step.setup)["mix_strength"]
        share = float(torch.distributions.Beta(strength, strength).sample())
        share = min(share, 1 - share)
        partners, order = (
            rows.to(inputs.device, non_blocking=True)
            for rows in (torch.randperm(3 * size), maths.interleaving(size))
        )
        inputs, targets = (x.lerp(x[partners], share) for x in (inputs, targets))

        groups = inputs[order].split(size)
        logits = torch.cat([step.forward(group).logits for group in groups])[order]
        consistency = maths.consistency_loss(logits[size:].softmax(dim=1), targets[size:])
        weight = self.settings.unlabeled_weight * (step.index + 1) / step.total
        return {
            "confident": F.cross_entropy(logits[:size], targets[:size]),
            "consistency": weight * consistency,
        }

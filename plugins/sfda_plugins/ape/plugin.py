import torch
from torch import Tensor
from torch.nn import functional as F

from sfda_engine import (
    Context,
    Head,
    InputError,
    Layer,
    Phase,
    Setup,
    Stage,
    Step,
    Stream,
    during,
    hookimpl,
)
from sfda_plugins.ape import ApeSettings, maths

PERTURB = "perturb"
_EMBEDDING = 512


class Ape:
    def __init__(self, settings: ApeSettings) -> None:
        self.settings = settings

    @hookimpl
    def stages(self, setup: Setup) -> list[Stage]:
        if setup.trained and self.settings.temperature != ApeSettings().temperature:
            raise InputError(
                "ape.temperature is that of a new classifier, and a --checkpoint keeps its own. "
                "Leave out --checkpoint, so that the source model is trained."
            )
        # Logits are Wz / T. Scaling z by 1 / T in the classifier leaves the neck's output as z.
        head = Head(
            neck=(Layer(kind="linear", width=_EMBEDDING), Layer(kind="unit_length")),
            classifier=(
                Layer(kind="unit_length", amount=1 / self.settings.temperature),
                Layer(kind="linear", bias=False),
            ),
        )
        labelled = {
            "source": Stream(data="source", full_batches=True),
            "labeled_target": Stream(data="labeled_target", full_batches=True),
        }
        recipe = {"batch_size": 16, "weight_decay": 5e-4}
        source = setup.source_stage(
            **recipe,
            epochs=setup.epochs_to_see(8_000, of="source", at_most=10),
            streams=labelled,
            head=head,
        )
        perturbing = self.settings.perturbation_weight > 0
        adapt = setup.adapt_stage(
            **recipe,
            epochs=5,
            steps_per_epoch=min(400, max(10, setup.sizes["target"] // 32)),
            streams={**labelled, "target": Stream(data="target", scale=2, full_batches=True)},
            trains=source.trains,
            phases=(Phase(), Phase(name=PERTURB, repeats=int(perturbing))),
            passes=10 if perturbing else 4,
        )
        return [source, adapt]

    @hookimpl
    def start_stage(self, context: Context) -> None:
        network = context.network
        widths = network.backbone_width, network.feature_width
        if self.settings.perturbation == "reference" and widths[0] != widths[1]:
            raise InputError(
                "ape.perturbation=reference compares the backbone's output with the embedding, "
                f"but their widths are {widths[0]} and {widths[1]}. Use `prediction`."
            )

    @hookimpl
    def losses(self, step: Step) -> dict[str, Tensor]:
        settings, batches = self.settings, (step.batch("source"), step.batch("labeled_target"))
        labelled = step.forward(torch.cat([batch.inputs for batch in batches]))
        labels = torch.cat([batch.labels for batch in batches])
        terms = {"supervised": F.cross_entropy(labelled.logits, labels)}
        if "target" not in step.stage.streams:
            return terms
        unlabelled = step.forward()
        # A checkpoint's own neck does not give features of unit length.
        embeddings = (F.normalize(each.features, dim=1) for each in (labelled, unlabelled))
        exploration, confident = maths.exploration_loss(
            unlabelled.logits, settings.entropy_threshold
        )
        step.figures["confident_share"] = confident.float().mean()
        return terms | {
            "attraction": settings.attraction_weight * maths.attraction_loss(*embeddings),
            "exploration": settings.exploration_weight * exploration,
        }

    @hookimpl(specname="losses")
    @during(phase=PERTURB)
    def perturb(self, step: Step) -> dict[str, Tensor]:
        settings = self.settings
        images = torch.cat([step.batch("labeled_target").inputs, step.batch().inputs])
        with torch.set_grad_enabled(settings.perturbation == "reference"):
            clean = step.forward(images, mode="paused")
        offset = maths.perturbation(
            lambda probe: step.forward(probe, mode="paused").logits,
            images,
            maths.scaled_radius(settings.probe_radius, step.setup.input_shape),
            maths.scaled_radius(settings.radius, step.setup.input_shape),
        )
        perturbed = step.forward(images + offset)
        compared = (clean.logits, perturbed.logits)
        if settings.perturbation == "reference":
            assert clean.backbone is not None
            compared = (clean.backbone, F.normalize(perturbed.features, dim=1))
        per_entry = maths.divergence(*compared) / compared[0].shape[1]
        return {"perturbation": settings.perturbation_weight * per_entry}

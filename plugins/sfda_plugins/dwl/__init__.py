"""DWL: domain alignment against class discrimination, weighed by how each is going."""

from typing import Any, Literal

from pydantic import Field

from sfda_engine import Manifest, Settings


class DwlSettings(Settings):
    source_repeats: int = Field(
        default=2, ge=0, description="Phase 1: updates on the source's labels."
    )
    discriminator_weight: float = Field(
        default=0.1, ge=0, description="Phase 2: of the discriminator's loss."
    )
    disagreement_weight: float = Field(
        default=1.0, ge=0, description="Phase 3: of the two extra classifiers' gap on the target."
    )
    generator_repeats: int = Field(default=2, ge=0, description="Phase 4: updates of the features.")
    alignment_weight: float = Field(
        default=0.2, ge=0, description="Phase 4: of fooling the discriminator."
    )
    discrepancy_weight: float = Field(
        default=1.0, ge=0, description="Phase 4: of the classifiers' gaps."
    )
    fixed_tau: float | None = Field(
        default=None, ge=0, le=1, description="Hold τ here. Default: it is measured each epoch."
    )
    self_training: bool = Field(
        default=True, description="Phase 5: train on the target's own labels."
    )
    adversarial_loss: Literal["paper", "reference"] = Field(
        default="paper",
        description="Use domain labels, or the loss in the authors' code, which has none.",
    )
    sample_weighting: bool = Field(
        default=False, description="Scale the smaller domain's images up, by the ratio of sizes."
    )


_PAPER: dict[str, Any] = {"source_repeats": 8, "generator_repeats": 8, "adapt.epochs": 200}
_PHOTOS = {
    **_PAPER,
    "backbone": "resnet50",
    "source.epochs": 10,
    "self_training": False,
    "adapt.optimizer": "sgd",
    "adapt.batch_size": 16,
    "adapt.learning_rate": 1e-3,
    "adapt.backbone_rate": 1,
    "adapt.backbone_momentum": 0,
}

MANIFEST = Manifest(
    summary="Aligns the domains adversarially, balanced against class separation.",
    citation='Xiao and Zhang, "Dynamic Weighted Learning for Unsupervised Domain Adaptation", '
    "CVPR 2021",
    factory="sfda_plugins.dwl.plugin:Dwl",
    settings=DwlSettings,
    needs=("source",),
    terms=(
        "supervised",
        "discriminator",
        "classifiers",
        "disagreement",
        "alignment",
        "discrepancy",
        "self_training",
    ),
    presets={
        "demo": {
            "adapt.epochs": 8,
            "adapt.steps_per_epoch": 15,
            "source_repeats": 1,
            "generator_repeats": 1,
        },
        "digits": {
            **_PAPER,
            "backbone": "lenet-bn",
            "adapt.steps_per_epoch": 100,
            "adapt.learning_rate": 2e-4,
        },
        "office31": _PHOTOS,
        "imageclef": _PHOTOS,
        "visda": {**_PHOTOS, "backbone": "resnet101"},
    },
)

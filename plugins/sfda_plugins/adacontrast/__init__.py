"""AdaContrast, with the patch mixing and confidence weights of SPM as settings."""

from typing import Any

from pydantic import Field

from sfda_engine import Manifest, Settings


class AdaContrastSettings(Settings):
    neighbours: int = Field(default=10, ge=1, description="N: how many vote on a label.")
    teacher_momentum: float = Field(
        default=0.95, ge=0, lt=1, description="m: of the average that gives the keys and votes."
    )
    temperature: float = Field(default=0.07, gt=0, description="τ: of the contrastive loss.")
    pseudo_label_weight: float = Field(default=1.0, ge=0, description="Of the voted labels' loss.")
    contrast_weight: float = Field(default=1.0, ge=0, description="Of the contrastive loss.")
    diversity_weight: float = Field(default=1.0, ge=0, description="Of the batch's diversity.")
    smallest_crop: float = Field(
        default=0.3,
        gt=0,
        le=1,
        description="Of a strong view's area. With its own zoom, that is about MoCo v2's range.",
    )
    patch_mixing: float = Field(
        default=0.0,
        ge=0,
        le=1,
        description="SPM: the share of strong views whose patches are blended with shuffled ones.",
    )
    confidence_weights: bool = Field(
        default=False, description="SPM: weigh each label by its vote's confidence and margin."
    )


_PAPER: dict[str, Any] = {
    "teacher_momentum": 0.999,
    "class_prior": "uniform",
    "adapt.batch_size": 128,
    "adapt.learning_rate": 0.002,
    "adapt.backbone_rate": 0.1,
}

MANIFEST = Manifest(
    summary="Strong views learn their neighbours' votes, beside a contrastive loss.",
    citation='Chen, Wang, Darrell and Ebrahimi, "Contrastive Test-Time Adaptation", CVPR 2022',
    factory="sfda_plugins.adacontrast.plugin:AdaContrast",
    settings=AdaContrastSettings,
    needs=("pixels",),
    terms=("pseudo_label", "contrast", "diversity"),
    # Otherwise the banks would start from other statistics than the views that query them.
    includes={"bn-stats": {}, "adacontrast": {}},
    presets={
        "demo": {"adapt.epochs": 4},
        "pacs": {**_PAPER, "adapt.epochs": 100},
        "spm": {"patch_mixing": 0.8, "confidence_weights": True, "neighbours": 3},
    },
)

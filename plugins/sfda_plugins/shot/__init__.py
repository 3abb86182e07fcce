"""SHOT, SHOT-IM and SHOT++."""

from dataclasses import replace
from typing import Any

from pydantic import Field

from sfda_engine import Manifest, Settings


class ShotSettings(Settings):
    entropy_weight: float = Field(default=1.0, ge=0, description="Of each prediction's entropy.")
    diversity_weight: float = Field(default=1.0, ge=0, description="β: of the batch's diversity.")
    pseudo_label_weight: float = Field(
        default=0.3, ge=0, description="γ1: of the centroid labels' loss."
    )
    pseudo_label_delay: int = Field(default=0, ge=0, description="Epochs before that loss starts.")
    min_class_size: int = Field(
        default=0, ge=0, description="T_c: a class needs more images than this."
    )
    labeled_weight: float = Field(
        default=1.0, ge=0, description="Of the labelled target images' loss."
    )


class ShotImSettings(ShotSettings):
    pseudo_label_weight: float = Field(
        default=0.0, ge=0, description="γ1: of the centroid labels' loss."
    )


_PHOTOS = {"adapt.epochs": 15}
_PRESETS: dict[str, dict[str, Any]] = {
    "digits": {"adapt.epochs": 15, "pseudo_label_weight": 0.1},
    "office31": _PHOTOS,
    "office-home": _PHOTOS,
    "office-caltech": _PHOTOS,
    "visda": {**_PHOTOS, "adapt.learning_rate": 0.001, "pseudo_label_delay": 1},
    "partial-set": {"diversity_weight": 0.0, "min_class_size": 10},
    "semi-supervised": {"pseudo_label_weight": 0.1},
}

SHOT = Manifest(
    summary="Confident and varied predictions, with labels from class centroids.",
    citation='Liang et al., "Do We Really Need to Access the Source Data?", ICML 2020',
    factory="sfda_plugins.shot.plugin:Shot",
    settings=ShotSettings,
    handles=("labeled_target", "open_set"),
    terms=("entropy", "diversity", "pseudo_label", "labeled"),
    presets=_PRESETS,
)

SHOT_IM = replace(
    SHOT,
    summary="SHOT without its pseudo-labels: information maximisation alone.",
    settings=ShotImSettings,
    terms=("entropy", "diversity", "labeled"),
    presets={
        name: {key: value for key, value in preset.items() if key != "pseudo_label_weight"}
        for name, preset in _PRESETS.items()
    },
)

SHOT_PLUS = Manifest(
    summary="SHOT with the rotation task, then labeling transfer.",
    citation='Liang et al., "Source Data-absent Unsupervised Domain Adaptation through '
    'Hypothesis Transfer and Labeling Transfer", TPAMI 2021',
    includes={"shot": {}, "rotation": {}, "labeling-transfer": {}},
)

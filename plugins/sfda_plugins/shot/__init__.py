"""SHOT, SHOT-IM and SHOT++."""

from dataclasses import replace
from typing import Any

from pydantic import Field

from sfda_engine import Manifest, Settings


class ShotSettings(Settings):
    entropy_weight: float = Field(default=1.0, ge=0, description="Of each prediction's entropy.")
    diversity_weight: float = Field(default=1.0, ge=0, description="β: of the batch's diversity.")
    pseudo_label_weight: float | None = Field(
        default=None,
        ge=0,
        description="γ1: of the centroid labels' loss. Default: 0.3; 0.1 on a digit net.",
    )
    pseudo_label_delay: int = Field(default=0, ge=0, description="Epochs before that loss starts.")
    min_class_size: int = Field(
        default=0, ge=0, description="T_c: a class needs more images than this."
    )
    labeled_weight: float = Field(
        default=1.0, ge=0, description="Of the labelled target images' loss."
    )


class ShotImSettings(ShotSettings):
    pseudo_label_weight: float | None = Field(
        default=0.0, ge=0, description="γ1: of the centroid labels' loss."
    )


_PAPER = {"adapt.epochs": 15, "class_prior": "uniform"}
_PRESETS: dict[str, dict[str, Any]] = {
    "digits": {**_PAPER, "pseudo_label_weight": 0.1},
    "office31": _PAPER,
    "office-home": _PAPER,
    "office-caltech": _PAPER,
    "visda": {**_PAPER, "adapt.learning_rate": 0.001, "pseudo_label_delay": 1},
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
    labelling_work=lambda images, classes: 1500 * images * classes,
    presets=_PRESETS,
    published={
        "digits": {"S→M": 98.9},
        "office31": {
            "A→D": 94.0,
            "A→W": 90.1,
            "D→A": 74.7,
            "D→W": 98.4,
            "W→A": 74.3,
            "W→D": 99.9,
            "mean": 88.6,
        },
        "office-home": {"mean": 71.8},
        "visda": {"S→R": 82.9, "mean": 82.9},
    },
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
    published={
        "digits": {"S→M": 99.0},
        "office31": {"mean": 87.3},
        "office-home": {"mean": 70.5},
        "visda": {"S→R": 80.4, "mean": 80.4},
    },
)

SHOT_PLUS = Manifest(
    summary="SHOT with the rotation task, then labeling transfer.",
    citation='Liang et al., "Source Data-absent Unsupervised Domain Adaptation through '
    'Hypothesis Transfer and Labeling Transfer", TPAMI 2021',
    includes={"shot": {}, "rotation": {}, "labeling-transfer": {}},
    published={
        "office31": {"A→D": 94.2, "A→W": 90.3, "D→A": 76.2, "W→A": 75.7},
        "office-home": {"mean": 73.0},
    },
)

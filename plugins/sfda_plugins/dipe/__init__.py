"""DIPE: only the weights that the domains share follow the gradient."""

from typing import Literal

from pydantic import Field

from sfda_engine import Manifest, Settings


class DipeSettings(Settings):
    passive_share: float = Field(
        default=0.5, ge=0, lt=1, description="d: the share of weights that start out passive."
    )
    fixed_share: float | None = Field(
        default=None,
        gt=0,
        le=1,
        description="Hold the invariant share τ here. Default: it climbs from 1 − d.",
    )
    threshold: Literal["global", "per_tensor"] = Field(
        default="global", description="Rank all weights together, or each tensor's apart."
    )
    entropy_weight: float = Field(default=1.0, ge=0, description="Of each prediction's entropy.")
    diversity_weight: float = Field(default=1.0, ge=0, description="Of the batch's diversity.")
    second_classifier_weight: float = Field(
        default=0.3, ge=0, description="γ: of the trainable classifier's information loss."
    )
    pseudo_label_weight: float | None = Field(
        default=None,
        ge=0,
        description="β: of the corrected labels' loss. Default: 0.3; 0.1 on a digit net.",
    )
    neighbours: int = Field(default=4, ge=0, description="n: how many vote on a label; 0 for none.")


_PAPER = {"adapt.epochs": 15, "class_prior": "uniform"}

MANIFEST = Manifest(
    summary="Trains only domain-invariant weights, with neighbour-corrected labels.",
    citation='Wang et al., "Exploring Domain-Invariant Parameters for Source Free Domain '
    'Adaptation", CVPR 2022',
    factory="sfda_plugins.dipe.plugin:Dipe",
    settings=DipeSettings,
    terms=("entropy", "diversity", "second_classifier", "pseudo_label"),
    labelling_work=lambda images, classes: images * (1500 * classes + 256 * images),
    optimizers=("nesterov", "sgd"),
    presets={
        "digits": {**_PAPER, "pseudo_label_weight": 0.1},
        "office31": _PAPER,
        "office-home": {**_PAPER, "passive_share": 0.6},
        "visda": {**_PAPER, "adapt.learning_rate": 0.001},
    },
    published={
        "office31": {
            "A→D": 96.6,
            "A→W": 93.1,
            "D→A": 75.5,
            "D→W": 98.4,
            "W→A": 77.2,
            "W→D": 99.6,
            "mean": 90.1,
        },
        "office-home": {"mean": 72.5},
        "visda": {"S→R": 83.1, "mean": 83.1},
    },
)

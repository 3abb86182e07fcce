"""NRC and AaD: predict as your nearest neighbours in a bank of features do."""

from typing import Any

from pydantic import Field

from sfda_engine import Manifest, Settings


class NrcSettings(Settings):
    neighbours: int = Field(default=2, ge=1, description="K: an image's neighbours.")
    expanded: int = Field(default=3, ge=1, description="M: each of those neighbours' own.")
    late_increase: int = Field(default=0, ge=0, description="Added to K and M from half-time.")
    weak_weight: float = Field(
        default=0.1, ge=0, description="r: of one-way neighbours, and of neighbours' neighbours."
    )
    diversity_weight: float = Field(default=1.0, ge=0, description="Of the batch's diversity.")


class AadSettings(Settings):
    neighbours: int = Field(default=3, ge=1, description="K: an image's neighbours.")
    dispersion_decay: float = Field(
        default=1.0, ge=0, description="β: dispersion is weighted by (1 + 10t)^−β."
    )
    cap_dispersion: bool = Field(
        default=True,
        description="With few classes, scale dispersion down so that it cannot swamp attraction.",
    )


def _paper(epochs: int, **more: Any) -> dict[str, Any]:
    recipe = {"adapt.epochs": epochs, "adapt.learning_rate": 1e-3, "class_prior": "uniform"}
    return {**recipe, **more}


_DECAYING = {"adapt.rate_decay": 10}
_VISDA = {**_DECAYING, "adapt.weight_decay": 1e-3, "neighbours": 5}

NRC = Manifest(
    summary="Agrees with reciprocal neighbours, and with their neighbours.",
    citation='Yang et al., "Exploiting the Intrinsic Neighborhood Structure for Source-free '
    'Domain Adaptation", NeurIPS 2021',
    factory="sfda_plugins.neighbourhood.plugin:Nrc",
    settings=NrcSettings,
    terms=("neighbours", "expanded", "diversity"),
    presets={
        "office31": _paper(50, **_DECAYING),
        "office-home": _paper(40, neighbours=3, expanded=2, late_increase=2),
        "visda": _paper(15, **_VISDA, expanded=5),
    },
    published={"office31": {"mean": 89.4}, "office-home": {"mean": 72.2}},
)

AAD = Manifest(
    summary="Attracts each image to its neighbours, and disperses it from the rest of the batch.",
    citation='Yang et al., "Attracting and Dispersing: A Simple Approach for Source-free Domain '
    'Adaptation", NeurIPS 2022',
    factory="sfda_plugins.neighbourhood.plugin:Aad",
    settings=AadSettings,
    terms=("neighbours", "dispersion"),
    presets={
        "office31": _paper(50, cap_dispersion=False),
        "office-home": _paper(40, cap_dispersion=False, dispersion_decay=0),
        "visda": _paper(15, **_VISDA, cap_dispersion=False, dispersion_decay=5),
    },
    published={"office31": {"mean": 89.9}},
)

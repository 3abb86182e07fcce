"""APE: attract, perturb and explore, from a labelled source and a few target labels."""

from typing import Any, Literal

from pydantic import Field

from sfda_engine import Manifest, Settings


class ApeSettings(Settings):
    attraction_weight: float = Field(
        default=10.0, ge=0, description="α: of the MMD between the sets."
    )
    exploration_weight: float = Field(
        default=1.0, ge=0, description="β: of confident images' own labels."
    )
    entropy_threshold: float = Field(
        default=0.5, gt=0, description="ε: below it an image is confident."
    )
    perturbation: Literal["prediction", "reference"] = Field(
        default="prediction", description="Compare predictions (the paper) or features (its code)."
    )
    perturbation_weight: float = Field(
        default=10.0,
        ge=0,
        description="γ. With `prediction`, it is divided by the number of classes.",
    )
    radius: float = Field(
        default=25.0, ge=0, description="R: the perturbation's length, at 3×224×224."
    )
    probe_radius: float = Field(
        default=1.0, ge=0, description="ξ: that of the noise that finds it."
    )
    temperature: float = Field(default=0.05, gt=0, description="Of a new cosine classifier.")


def _paper(iterations: int) -> dict[str, Any]:
    return {
        "backbone": "resnet34",
        "source.epochs": 1,
        "source.steps_per_epoch": 5000,
        "source.learning_rate": 0.01,
        "adapt.epochs": iterations // 5000,
        "adapt.steps_per_epoch": 5000,
        "adapt.decay_steps": 100_000,
    }


MANIFEST = Manifest(
    summary="Pulls the target towards the source and a few labelled target images.",
    citation='Kim and Kim, "Attract, Perturb, and Explore: Learning a Feature Alignment Network '
    'for Semi-supervised Domain Adaptation", ECCV 2020',
    factory="sfda_plugins.ape.plugin:Ape",
    settings=ApeSettings,
    needs=("source", "labeled_target", "pixels"),
    terms=("supervised", "attraction", "exploration", "perturbation"),
    presets={
        "demo": {"source.epochs": 3, "adapt.epochs": 2},
        "office31": _paper(50_000),
        "office-home": _paper(50_000),
        "domainnet": _paper(70_000),
    },
)

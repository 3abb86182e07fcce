"""Co-learn: train on the images where the model and a frozen guide do not clash."""

from pydantic import Field

from sfda_engine import Manifest, Settings


class ColearnSettings(Settings):
    temperature: float = Field(default=0.01, gt=0, description="T: of the guide's cosines.")
    confidence: float = Field(
        default=0.5, ge=0, le=1, description="γ: above it a side is confident."
    )


_PAPER = {"adapt.epochs": 15}

MANIFEST = Manifest(
    summary="Labels from the model and a frozen guide, where they agree or only one is sure.",
    citation='Zhang et al., "Rethinking the Role of Pre-Trained Networks in Source-Free Domain '
    'Adaptation", ICCV 2023',
    factory="sfda_plugins.colearn.plugin:Colearn",
    settings=ColearnSettings,
    needs=("guide",),
    terms=("pseudo_label",),
    presets={"office31": _PAPER, "office-home": _PAPER, "visda": _PAPER},
)

"""SHOT++'s self-supervised task: tell by how much an image was turned."""

from pydantic import Field

from sfda_engine import Manifest, Settings


class RotationSettings(Settings):
    weight: float | None = Field(
        default=None,
        ge=0,
        description="γ2: of the loss in the adapt stage. Default: 0.6; 0.2 on a digit net.",
    )


_PAPER = {"rotation-warmup.epochs": 15}

MANIFEST = Manifest(
    summary="Adds a task: tell by how much an image was turned, given the original.",
    citation='Liang et al., "Source Data-absent Unsupervised Domain Adaptation through '
    'Hypothesis Transfer and Labeling Transfer", TPAMI 2021',
    factory="sfda_plugins.rotation.plugin:Rotation",
    settings=RotationSettings,
    needs=("pixels",),
    handles=("open_set",),
    terms=("rotation",),
    presets={
        "demo": {"rotation-warmup.epochs": 2},
        "digits": {**_PAPER, "weight": 0.2},
        "office31": _PAPER,
        "office-home": _PAPER,
        "office-caltech": _PAPER,
        "visda": {**_PAPER, "rotation-warmup.learning_rate": 0.001},
        "semi-supervised": {"weight": 0.2},
    },
)

"""SHOT++'s last stage: MixMatch from the confident part of the target to the rest."""

from typing import Any

from pydantic import Field

from sfda_engine import Manifest, Settings


class LabelingTransferSettings(Settings):
    mix_strength: float | None = Field(
        default=None,
        gt=0,
        description="α: mixing follows Beta(α, α). Default: 0.75; 0.1 on a digit net.",
    )
    unlabeled_weight: float = Field(
        default=100.0, ge=0, description="The final weight of the unconfident images' loss."
    )
    new_classifier: bool = Field(
        default=False, description="Start the classifier afresh, as the paper does."
    )


def _paper(epochs: int, **more: Any) -> dict[str, Any]:
    recipe = {
        f"labeling-transfer.{key}": value for key, value in {"epochs": epochs, **more}.items()
    }
    return {**recipe, "new_classifier": True}


MANIFEST = Manifest(
    summary="Then treats confident images as labelled, and runs MixMatch on the rest.",
    citation='Liang et al., "Source Data-absent Unsupervised Domain Adaptation through '
    'Hypothesis Transfer and Labeling Transfer", TPAMI 2021',
    factory="sfda_plugins.labeling_transfer.plugin:LabelingTransfer",
    settings=LabelingTransferSettings,
    handles=("labeled_target", "open_set"),
    presets={
        "demo": {"labeling-transfer.epochs": 3},
        "digits": _paper(30, mix_strength=0.1),
        "office31": _paper(100),
        "office-home": _paper(50),
        "office-caltech": _paper(100, batch_size=24),
        "visda": _paper(10, batch_size=24, learning_rate=0.001),
    },
)

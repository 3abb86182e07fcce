from pydantic import Field

from sfda_engine import Manifest, Settings


class MccSettings(Settings):
    temperature: float = Field(default=2.5, gt=0, description="T: softens the predictions.")
    weight: float = Field(default=1.0, ge=0, description="μ: of the loss.")


MANIFEST = Manifest(
    summary="Minimises how much each pair of classes is confused within a batch.",
    citation='Jin et al., "Minimum Class Confusion for Versatile Domain Adaptation", ECCV 2020',
    factory="sfda_mcc.plugin:Mcc",
    settings=MccSettings,
    terms=("confusion",),
)

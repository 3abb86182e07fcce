"""Re-estimating BatchNorm's statistics on the target."""

from pydantic import Field

from sfda_engine import Manifest, Settings


class BnStatsSettings(Settings):
    layers: float = Field(
        default=1, gt=0, le=1, description="The share of the layers, from the input on."
    )
    only_if_better: bool = Field(
        default=False,
        description="Try it on a sample first, and go on only if the predictions gain information.",
    )
    least_gain: float = Field(
        default=0.03,
        description="That gain, as a share of the most information possible. With no shift, "
        "sampling noise gives up to 0.02.",
    )
    decisive_change: float = Field(
        default=0.5,
        ge=0,
        le=1,
        description="Any gain will do if this share of the labels changes: the source's "
        "statistics then say little about the target.",
    )


MANIFEST = Manifest(
    summary="Re-estimates BatchNorm's statistics on the target. No weight changes.",
    factory="sfda_plugins.bn_stats.plugin:BnStats",
    settings=BnStatsSettings,
    handles=("open_set", "online"),
)

"""Re-estimating BatchNorm's statistics on the target."""

from pydantic import Field

from sfda_engine import Manifest, Settings


class BnStatsSettings(Settings):
    only_if_better: bool = Field(
        default=False,
        description="Try it on a sample first, and go on only if the predictions get clearer.",
    )


MANIFEST = Manifest(
    summary="Re-estimates BatchNorm's statistics on the target. No weight changes.",
    factory="sfda_plugins.bn_stats.plugin:BnStats",
    settings=BnStatsSettings,
    handles=("open_set",),
)

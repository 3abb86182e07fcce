"""Pseudo-labels by propagation over a graph of nearest neighbours."""

from pydantic import Field

from sfda_engine import Manifest, Settings


class PropagationSettings(Settings):
    neighbours: int = Field(
        default=10, ge=1, description="k: the most for an image; fewer where classes are small."
    )


MANIFEST = Manifest(
    summary="Pseudo-labels that are smooth over the target's neighbour graph. It has no loss.",
    factory="sfda_plugins.propagation.plugin:Propagation",
    settings=PropagationSettings,
    handles=("guide",),
)

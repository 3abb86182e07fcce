"""Pseudo-labels by propagation over a graph of nearest neighbours."""

from pydantic import Field

from sfda_engine import Manifest, Settings


class PropagationSettings(Settings):
    neighbours: int = Field(
        default=10, ge=1, description="k: the most for an image; fewer where classes are small."
    )
    gentle: float = Field(
        default=0.2,
        ge=0,
        le=1,
        description="The pull towards even classes with no evidence for them. It keeps rare "
        "classes alive, and lets absent ones fade.",
    )
    firm: float = Field(
        default=0.68,
        ge=0,
        le=1,
        description="The pull with full evidence, or a given prior. More splits real clusters.",
    )
    unconfirmed_bias: float = Field(
        default=0.75,
        ge=0,
        le=1,
        description="The share of a bias that is removed if only the logits show it, and not the "
        "clusters. Left in, it would grow with every round.",
    )
    doubt: float = Field(
        default=0.1,
        ge=0,
        le=1,
        description="The share of a gentle label that stays the model's own, so that a class too "
        "rare to form a cluster is not lost.",
    )
    own_weight: float = Field(
        default=0.35,
        ge=0,
        description="Of the model's own features beside a guide's, which are usually better.",
    )
    read_names: bool = Field(
        default=True, description="Use a guide's scores for the class names, as far as trusted."
    )


def _work(images: int, classes: int) -> float:
    """Two propagations of 75 steps, which wait on memory, and five searches of 256 features."""
    from sfda_engine.functional import graph_rows

    nodes = min(images, graph_rows(classes))
    return nodes * (50_000 * classes + 256 * (4 * nodes + images))


MANIFEST = Manifest(
    summary="Pseudo-labels that are smooth over the target's neighbour graph. It has no loss.",
    factory="sfda_plugins.propagation.plugin:Propagation",
    settings=PropagationSettings,
    labelling_work=_work,
    handles=("labeled_target", "guide", "class_descriptions"),
)

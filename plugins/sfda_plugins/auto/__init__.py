"""Our own recipe: a few steps, each of which is safe alone."""

from pydantic import Field

from sfda_engine import Manifest, Settings


class AutoSettings(Settings):
    biased_below: float = Field(
        default=0.75,
        ge=0,
        le=1,
        description="The evenness of the model's labels below which it leans to some classes. "
        "Above it, the head alone does as well as deeper training.",
    )
    even_from: float = Field(
        default=0.92,
        ge=0,
        le=1,
        description="The evenness of centred logits, or of a given prior, that counts as even. "
        "An even target reaches it in spite of sampling noise.",
    )
    consistent_from: float = Field(
        default=0.55,
        ge=0,
        le=1,
        description="The neighbour consistency that even labels need. Forced on a target of few "
        "classes, they split its clusters and stay below 0.5.",
    )
    learnable_from: float = Field(
        default=0.95,
        ge=0,
        le=1,
        description="With labels or a guide: if a head gets this share of the pseudo-labels of "
        "held-out images, the backbone's features are good enough.",
    )
    fewest_per_class: float = Field(
        default=5,
        ge=0,
        description="With fewer distinct images a class, neighbours are mostly of other classes.",
    )
    fewest_to_relearn: float = Field(
        default=100,
        ge=0,
        description="The distinct images a class from which a digit net learns better features, "
        "where no shift has biased it. With fewer, it learns its labels' errors.",
    )
    settled_below: float = Field(
        default=0.02,
        ge=0,
        le=1,
        description="If the graph changes a smaller share of the labels, there is more to lose "
        "than to gain.",
    )
    discriminant_weight: float = Field(
        default=2.5,
        ge=0,
        description="The spread of the target's discriminant, against that of the model's logits. "
        "More fits the pseudo-labels' errors.",
    )
    shrinkage: float = Field(
        default=0.7,
        gt=0,
        le=1,
        description="Of its covariance towards a sphere, since images are few and features many.",
    )


MANIFEST = Manifest(
    summary="The default. Statistics, graph labels and a calibrated head; deeper if need be.",
    factory="sfda_plugins.auto.plugin:Auto",
    settings=AutoSettings,
    defaults={"depth": "auto", "guard": "on"},
    presets={"demo": {"adapt.epochs": 1}},
    handles=("labeled_target",),
    terms=("pseudo_label",),
    includes={
        # Early layers see light and texture. The statistics of later ones follow the class mix.
        "bn-stats": {"only_if_better": True, "layers": 0.5},
        "auto": {},
        "propagation": {},
    },
)

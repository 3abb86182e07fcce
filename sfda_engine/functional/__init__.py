"""Maths that methods share: tensors in, tensors out. Part of the public API."""

from sfda_engine.functional.augmentation import (
    random_crop,
    random_distortion,
    random_jitter,
    random_zoom,
)
from sfda_engine.functional.clustering import centroid_labels, centroids, with_bias_unit
from sfda_engine.functional.few_labels import known_labels, with_known_labels, worth_labelling
from sfda_engine.functional.graph import (
    distinct_neighbours,
    graph_embedding,
    graph_rows,
    merged_duplicates,
    propagated,
    rebalanced,
    softened,
    typical_class_size,
)
from sfda_engine.functional.information import (
    class_shares,
    diversity_loss,
    entropy,
    even_shares,
    evenness,
    information_before_and_after,
    information_maximization,
    inverse_temperature,
    ramp,
    sureness,
    unknown_threshold,
    vanished_classes,
    weighted_mean,
)
from sfda_engine.functional.names import name_evidence, trust_in_names
from sfda_engine.functional.neighbours import (
    first_duplicates,
    group_means,
    nearest_neighbours,
    nearest_rows,
    neighbour_agreement,
    neighbour_consistency,
)
from sfda_engine.functional.priors import centred_evenness, estimated_prior, is_narrow
from sfda_engine.functional.updates import sgd_step

__all__ = [
    "centred_evenness",
    "centroid_labels",
    "centroids",
    "class_shares",
    "distinct_neighbours",
    "diversity_loss",
    "entropy",
    "estimated_prior",
    "even_shares",
    "evenness",
    "first_duplicates",
    "graph_embedding",
    "graph_rows",
    "group_means",
    "information_before_and_after",
    "information_maximization",
    "inverse_temperature",
    "is_narrow",
    "known_labels",
    "merged_duplicates",
    "name_evidence",
    "nearest_neighbours",
    "nearest_rows",
    "neighbour_agreement",
    "neighbour_consistency",
    "propagated",
    "ramp",
    "random_crop",
    "random_distortion",
    "random_jitter",
    "random_zoom",
    "rebalanced",
    "sgd_step",
    "softened",
    "sureness",
    "trust_in_names",
    "typical_class_size",
    "unknown_threshold",
    "vanished_classes",
    "weighted_mean",
    "with_bias_unit",
    "with_known_labels",
    "worth_labelling",
]

"""Maths that methods share: tensors in, tensors out. Part of the public API."""

from sfda_engine.functional.clustering import centroid_labels, centroids, with_bias_unit
from sfda_engine.functional.graph import graph_embedding, propagated, rebalanced, typical_class_size
from sfda_engine.functional.information import (
    class_shares,
    diversity_loss,
    entropy,
    even_shares,
    evenness,
    information_maximization,
    sureness,
    unknown_threshold,
    weighted_mean,
)
from sfda_engine.functional.neighbours import nearest_neighbours, nearest_rows, neighbour_agreement
from sfda_engine.functional.priors import estimated_prior, is_narrow
from sfda_engine.functional.updates import sgd_step

__all__ = [
    "centroid_labels",
    "centroids",
    "class_shares",
    "diversity_loss",
    "entropy",
    "estimated_prior",
    "even_shares",
    "evenness",
    "graph_embedding",
    "information_maximization",
    "is_narrow",
    "nearest_neighbours",
    "nearest_rows",
    "neighbour_agreement",
    "propagated",
    "rebalanced",
    "sgd_step",
    "sureness",
    "typical_class_size",
    "unknown_threshold",
    "weighted_mean",
    "with_bias_unit",
]

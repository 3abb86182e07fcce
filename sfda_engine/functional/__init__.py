"""Maths that methods share: tensors in, tensors out. Part of the public API."""

from sfda_engine.functional.clustering import centroid_labels, centroids, with_bias_unit
from sfda_engine.functional.information import (
    diversity_loss,
    entropy,
    information_maximization,
    unknown_threshold,
    weighted_mean,
)
from sfda_engine.functional.neighbours import nearest_neighbours
from sfda_engine.functional.updates import sgd_step

__all__ = [
    "centroid_labels",
    "centroids",
    "diversity_loss",
    "entropy",
    "information_maximization",
    "nearest_neighbours",
    "sgd_step",
    "unknown_threshold",
    "weighted_mean",
    "with_bias_unit",
]

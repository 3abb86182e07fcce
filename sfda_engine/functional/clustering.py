"""Class centroids, and labels by the nearest one."""

import torch
from torch import Tensor
from torch.nn import functional as F


def with_bias_unit(features: Tensor) -> Tensor:
    """(n, width) with a constant 1 appended, at unit length: (n, width + 1)."""
    padded = F.pad(features, (0, 1), value=1.0)
    return padded.div_(padded.norm(dim=1, keepdim=True))


def centroids(features: Tensor, weights: Tensor) -> Tensor:
    """The means of (n, width) features under (n, classes) weights: (classes, width)."""
    return weights.T @ features / (1e-8 + weights.sum(dim=0)[:, None])


def centroid_labels(
    features: Tensor,
    probabilities: Tensor,
    *,
    min_class_size: int = 0,
    anchors: tuple[Tensor, Tensor] | None = None,
) -> Tensor:
    """Label each row by its most cosine-similar class centroid, in two rounds (Liang et al., 2020).

    Args:
        features: (n, width).
        probabilities: (n, classes), the first round's weights.
        min_class_size: A class is eligible only with more rows than this.
        anchors: Features (m, width) and true classes (m,) that count in every round.

    Returns:
        (n,) class indices.
    """
    count, classes = probabilities.shape
    weights = probabilities
    if anchors is not None:
        features = torch.cat([features, anchors[0]])
        weights = torch.cat([weights, F.one_hot(anchors[1], classes).to(weights)])
    units = with_bias_unit(features)
    labels = weights.argmax(dim=1)
    for _ in range(2):
        eligible = labels.bincount(minlength=classes) > min_class_size
        if not eligible.any():
            break
        similarity = units[:count] @ F.normalize(centroids(units, weights), dim=1).T
        labels[:count] = similarity.masked_fill_(~eligible, -torch.inf).argmax(dim=1)
        weights = torch.zeros_like(weights).scatter_(1, labels[:, None], 1.0)
    return labels[:count]

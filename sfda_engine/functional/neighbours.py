"""Nearest neighbours by cosine, without ever holding an n × n matrix."""

import torch
from torch import Tensor
from torch.nn import functional as F

_SIMILARITIES_PER_BLOCK = 2**23


def nearest_neighbours(features: Tensor, count: int) -> Tensor:
    """For each row of (n, width), the `count` other rows most cosine-similar to it: (n, count).

    Nearest first, and the lower index on ties. `count` is capped at n − 1.
    """
    units = F.normalize(features, dim=1)
    return nearest_rows(units, units, count, torch.arange(len(units), device=units.device))


def nearest_rows(queries: Tensor, units: Tensor, count: int, own: Tensor | None = None) -> Tensor:
    """The same for (m, width) queries among (n, width), both of unit length: (m, count).

    `own` holds the (m,) rows that are the queries themselves, and are left out.
    """
    count = min(count, len(units) - (own is not None))
    found, size = [], max(1, _SIMILARITIES_PER_BLOCK // len(units))
    for start in range(0, len(queries), size):
        similarity = queries[start : start + size] @ units.T
        if own is not None:
            similarity.scatter_(1, own[start : start + size, None], -torch.inf)
        values, nearest = similarity.topk(min(count + 1, len(units)), dim=1)
        # topk orders ties arbitrarily, so on a CPU the few rows that have one are redone by argmax.
        # On a GPU, finding them would make the host wait.
        if units.is_cpu and (tied := (values[:, 1:] == values[:, :-1]).any(dim=1)).any():
            contested = similarity[tied]
            for rank in range(count):
                best = contested.argmax(dim=1, keepdim=True)
                nearest[tied, rank] = best[:, 0]
                contested.scatter_(1, best, -torch.inf)
        found.append(nearest[:, :count])
    return torch.cat(found)


def first_duplicates(units: Tensor, similarity: float = 0.85) -> Tensor:
    """(n,) for each row of `graph_embedding`, the first that is a near-duplicate of it, or itself.

    Frames of one burst mostly pass the default cosine, and different objects hardly ever.
    """
    size = max(1, _SIMILARITIES_PER_BLOCK // len(units))
    return torch.cat([(rows @ units.T > similarity).byte().argmax(1) for rows in units.split(size)])


def group_means(values: Tensor, groups: Tensor) -> Tensor:
    """(groups, width) the mean of (n, width) values within each of (n,) groups."""
    sizes = groups.bincount()
    sums = values.new_zeros(len(sizes), values.shape[1]).index_add_(0, groups, values)
    return sums / sizes[:, None]


def neighbour_agreement(labels: Tensor, neighbours: Tensor) -> float:
    """The share of (n, count) neighbours that have their row's label, of (n,); 1 with none."""
    if not neighbours.numel():
        return 1.0
    return float((labels[neighbours] == labels[:, None]).float().mean())


def neighbour_consistency(labels: Tensor, neighbours: Tensor) -> float:
    """That agreement beyond chance: Cohen's kappa. It is 0 for labels of a single class."""
    by_chance = 1 - float(labels.bincount().square().sum()) / len(labels) ** 2
    return 1 - (1 - neighbour_agreement(labels, neighbours)) / by_chance if by_chance else 0.0

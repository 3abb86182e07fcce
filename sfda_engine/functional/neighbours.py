"""Nearest neighbours by cosine, without ever holding an n × n matrix."""

import torch
from torch import Tensor
from torch.nn import functional as F

_SIMILARITIES_PER_BLOCK = 2**23


def nearest_neighbours(features: Tensor, count: int, rows: Tensor | None = None) -> Tensor:
    """The other rows most cosine-similar to each row: nearest first, the lower index on ties.

    Args:
        features: (n, width).
        count: How many, capped at n − 1.
        rows: (m,) the rows to search for; all of them by default.

    Returns:
        (m, count) row indices.
    """
    units = F.normalize(features, dim=1)
    count = min(count, len(units) - 1)
    if rows is None:
        rows = torch.arange(len(units), device=units.device)
    found = []
    for block in rows.split(max(1, _SIMILARITIES_PER_BLOCK // len(units))):
        similarity = (units[block] @ units.T).scatter_(1, block[:, None], -torch.inf)
        values, nearest = similarity.topk(count + 1, dim=1)
        # topk orders ties arbitrarily, so the few rows that have one are redone by argmax.
        tied = (values[:, 1:] == values[:, :-1]).any(dim=1).nonzero()[:, 0]
        contested = similarity[tied]
        for rank in range(count if len(tied) else 0):
            best = contested.argmax(dim=1, keepdim=True)
            nearest[tied, rank] = best[:, 0]
            contested.scatter_(1, best, -torch.inf)
        found.append(nearest[:, :count])
    return torch.cat(found)

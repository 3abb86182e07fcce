import torch
from torch import Tensor


def confident_rows(entropies: Tensor, classes: Tensor) -> Tensor:
    """A (n,) mask of each predicted class's surest rows.

    Every class gives the same share: that of all rows whose entropy is below the mean.
    """
    below = int((entropies < entropies.mean()).sum())
    order = entropies.argsort(stable=True)
    chosen = torch.zeros_like(classes, dtype=torch.bool)
    for label in classes.unique():
        members = order[classes[order] == label]
        chosen[members[: below * len(members) // len(classes)]] = True
    return chosen


def guess(first: Tensor, second: Tensor) -> Tensor:
    """The sharpened mean of two views' (n, classes) probabilities."""
    squared = (first + second).square()
    return squared / squared.sum(dim=1, keepdim=True)


def consistency_loss(probabilities: Tensor, targets: Tensor) -> Tensor:
    """The squared gap, averaged over rows and classes."""
    return (probabilities - targets).square().mean()


def interleaving(size: int) -> Tensor:
    """An order of 3·size rows that gives each group a third of the first. It undoes itself."""
    order = torch.arange(3 * size).view(3, size)
    third = size // 3
    for group, part in ((1, slice(third, 2 * third)), (2, slice(2 * third, size))):
        order[[0, group], part] = order[[group, 0], part]
    return order.flatten()

import torch
from torch import Tensor
from torch.nn import functional as F


def sample_factors(sources: int, targets: int, weight: float = 0.5) -> tuple[float, float]:
    """What source and target images are multiplied by, given how many there are of each."""
    return weight * (1 + targets / sources), weight * (1 + sources / targets)


def gap(first: Tensor, second: Tensor) -> Tensor:
    """δ: the mean absolute difference of two (n, classes) logits' probabilities."""
    return (first.softmax(dim=1) - second.softmax(dim=1)).abs().mean()


def discrepancy_loss(main: Tensor, first: Tensor, second: Tensor) -> Tensor:
    return gap(first, second) + gap(main, first) + gap(main, second)


def domain_loss(source: Tensor, target: Tensor) -> Tensor:
    """−ln D_s − ln(1 − D_t), from (n, 1) logits. With its arguments exchanged it fools D."""
    return F.softplus(-source).mean() + F.softplus(target).mean()


def reference_domain_loss(source: Tensor, target: Tensor) -> Tensor:
    """The authors' form: D_s against a constant D_t, row by row."""
    return F.binary_cross_entropy_with_logits(source, target.detach().sigmoid())


def self_training_loss(logits: Tensor) -> Tensor:
    """2μ times the cross-entropy of (n, classes) logits against their own labels."""
    chance = 1 / logits.shape[1]
    uncertainty = torch.special.entr(logits.detach().softmax(dim=1)).mean()
    trust = ((-uncertainty).exp() - chance) / (1 - chance)
    return 2 * trust * F.cross_entropy(logits, logits.argmax(dim=1))


class Moments:
    """Enough about a domain's features for its mean and scatter, in float64 on the CPU."""

    def __init__(self, classes: int, width: int) -> None:
        self.counts = torch.zeros(classes, dtype=torch.float64)
        self.sums = self.counts.new_zeros(classes, width)
        self.products = self.counts.new_zeros(width, width)

    def add(self, features: Tensor, labels: Tensor) -> None:
        features = features.double()
        self.counts.index_add_(0, labels, self.counts.new_ones(len(labels)))
        self.sums.index_add_(0, labels, features)
        self.products.addmm_(features.T, features)

    @property
    def mean(self) -> Tensor:
        return self.sums.sum(dim=0) / self.counts.sum()

    def scatters(self) -> tuple[Tensor, Tensor]:
        """(width, width) within and between the classes that are present."""
        of_classes = self.sums.T @ (self.sums / self.counts.clamp_min(1)[:, None])
        overall = self.counts.sum() * torch.outer(self.mean, self.mean)
        return self.products - of_classes, of_classes - overall

    def discriminability(self) -> float:
        """J: linear discriminant analysis's trace ratio, over the number of classes."""
        if self.counts.count_nonzero() < 2:
            return 0.0
        within, between = self.scatters()
        within.diagonal().add_(1e-3 * within.trace() / len(within) + 1e-6)
        return float(torch.linalg.solve(within, between).trace()) / len(self.counts)


def misalignment(source: Moments, target: Moments) -> float:
    """M: the squared distance between the domains' means."""
    return float((source.mean - target.mean).square().sum())


def balance(misalignments: list[float], discriminabilities: list[float]) -> float:
    """τ, from every M and J so far. Poor alignment raises it, and poor separation lowers it."""

    def scaled(values: list[float]) -> float:
        spread = max(values) - min(values)
        return 0.5 if spread < 1e-12 else (values[-1] - min(values)) / spread

    misaligned, separated = scaled(misalignments), scaled(discriminabilities)
    total = misaligned + (1 - separated)
    return 0.5 if total < 1e-8 else misaligned / total

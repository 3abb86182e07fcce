"""What hooks see between steps. Scoring labels are not within their reach."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from sfda_engine.data.bank import Domain
from sfda_engine.functional import entropy, unknown_threshold, weighted_mean
from sfda_engine.model.network import Network, Outputs
from sfda_engine.plugin.composition import Hook
from sfda_engine.training.optimizer import Parameter, trained_parameters
from sfda_engine.training.passes import Passes
from sfda_engine.training.stage import Role, Setup, Stage


@dataclass(frozen=True)
class PseudoLabels:
    """(n, classes) probabilities and (n,) weights. A weight of 0 abstains."""

    probabilities: Tensor
    weights: Tensor

    @property
    def classes(self) -> Tensor:
        """(n,) the likeliest class of each row."""
        return self.probabilities.argmax(dim=1)

    def relabelled(self, classes: Tensor) -> "PseudoLabels":
        """Hard labels of (n,) `classes`, with these weights."""
        one_hot = self.probabilities.new_zeros(self.probabilities.shape)
        return PseudoLabels(one_hot.scatter_(1, classes[:, None], 1.0), self.weights)

    def cross_entropy(self, logits: Tensor) -> Tensor:
        """The weighted mean loss of (n, classes) logits against the likeliest classes."""
        losses = F.cross_entropy(logits, self.classes, reduction="none")
        return weighted_mean(losses, self.weights)


@dataclass(frozen=True)
class Context:
    """A run between two epochs.

    Attributes:
        epoch: How many of the stage's epochs are done.
        target: The last eval pass over the whole target. Its rows are in random order, and are
            those that `Batch.rows` points to.
        modules: The stage's extra modules, once they are built.
        class_prior: (classes,) how common each class is taken to be.
        narrow: Whether the target is nearly one class. BatchNorm then keeps its statistics.
        guide: The (n, width) features that `--guide` gives the target.
        finished: The names of the stages that have run.
        say: Tells the user of a choice, now and in the run's `reason`.
        affords: Whether a stage fits in what is left of `--budget`.
    """

    setup: Setup
    stage: Stage
    epoch: int
    target: Outputs
    modules: Mapping[str, nn.Module]
    class_prior: Tensor
    narrow: bool
    guide: Tensor | None
    finished: Sequence[str]
    say: Callable[[str], None]
    affords: Callable[[Stage], bool]
    _passes: Passes
    _domains: Mapping[str, Domain]
    _labelers: Sequence[Hook]

    @property
    def network(self) -> Network:
        return self._passes.network

    def parameters(self) -> list[Parameter]:
        """What this stage trains."""
        return trained_parameters(self.network, self.modules, self.stage)

    def backbone_features(self) -> Tensor:
        """(n, width) what the backbone gave in the last eval pass."""
        if self.target.backbone is not None:
            return self.target.backbone.float()
        return self._passes.cached_features(self._domains["target"])

    def evaluate(self, role: Role) -> tuple[Outputs, Tensor]:
        """Run an eval pass over a labelled set, and return its outputs and labels."""
        domain = self._domains[role]
        if domain.labels is None:
            raise ValueError(f"{role} has no labels")
        return self._passes.evaluate(domain), self._passes.runtime.send(domain.labels)

    def with_own_statistics(self, count: int) -> Tensor:
        """Logits of the first `count` target images, if BatchNorm normalised by their statistics.
        The network does not change."""
        target = self._domains["target"]
        return self._passes.with_own_statistics(target.subset(torch.arange(len(target))[:count]))

    @torch.no_grad()
    def pseudo_labels(self) -> PseudoLabels:
        """Run this stage's `pseudo_labels` hooks, as the engine does before each epoch."""
        probabilities = self.target.probabilities
        threshold = unknown_threshold(probabilities) if self.setup.open_set else torch.inf
        labels = PseudoLabels(probabilities, (entropy(probabilities) <= threshold).float())
        for hook in self._labelers:
            labels = hook(context=self, labels=labels)
            if not isinstance(labels, PseudoLabels):
                raise hook.fault(f"must return PseudoLabels, not {type(labels).__name__}")
            shapes = tuple(labels.probabilities.shape), tuple(labels.weights.shape)
            if shapes != (expected := (tuple(probabilities.shape), (len(probabilities),))):
                raise hook.fault(f"returned the shapes {shapes}, not {expected}")
        return labels

"""What hooks see between steps. Scoring labels are not within their reach."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from sfda_engine.data.bank import Domain
from sfda_engine.functional import entropy, unknown_threshold, weighted_mean
from sfda_engine.model.modes import statistics_layers
from sfda_engine.model.network import Network, Outputs
from sfda_engine.plugin.composition import Hook
from sfda_engine.training.class_prior import ClassPrior
from sfda_engine.training.optimizer import Parameter, learning_statistics, trained_parameters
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
    guide: Tensor | None
    finished: Sequence[str]
    say: Callable[[str], None]
    affords: Callable[[Stage], bool]
    _prior: ClassPrior
    _passes: Passes
    _domains: Mapping[str, Domain]
    _labelers: Sequence[Hook]

    @property
    def network(self) -> Network:
        return self._passes.network

    @property
    def class_prior(self) -> Tensor:
        """(classes,) how common each class is taken to be."""
        return self._prior.read()

    @property
    def narrow(self) -> bool:
        """Whether the target seems to be one class. BatchNorm then keeps its statistics."""
        return self._prior.narrow

    @property
    def blank(self) -> Tensor:
        """(n,) which of the target's images show next to nothing, beside the rest."""
        return self._passes.runtime.send(self._domains["target"].blank())

    def sample(self, count: int) -> Tensor:
        """The rows of up to `count` target images, none of them blank or a copy of another."""
        return self._passes.runtime.send(self._domains["target"].sample(count))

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

    def with_own_statistics(self, count: int | Tensor) -> Tensor:
        """Logits of the first `count` target images, or of those rows, if the BatchNorm layers in
        the stage's `batch_statistics` normalised by their statistics. The network does not change.
        """
        target, share = self._domains["target"], self.stage.batch_statistics
        rows = count.cpu() if isinstance(count, Tensor) else torch.arange(len(target))[:count]
        layers = (
            statistics_layers(self.network)
            if share is None
            else learning_statistics(self.network, self.stage, share)
        )
        return self._passes.with_own_statistics(target.subset(rows), layers, keep=False)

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

"""What hooks see between steps. Scoring labels are not within their reach."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from torch import Tensor, nn
from torch.nn import functional as F

from sfda_engine.functional import weighted_mean
from sfda_engine.model.network import Network, Outputs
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
    """Attributes:
    epoch: How many of the stage's epochs are done.
    target: The last eval pass over the whole target. Rows match `Batch.rows`.
    modules: The stage's extra modules, once they are built.
    evaluate: Runs an eval pass over a labelled set, and returns its outputs and labels.
    """

    setup: Setup
    network: Network
    stage: Stage
    epoch: int
    target: Outputs
    modules: Mapping[str, nn.Module]
    evaluate: Callable[[Role], tuple[Outputs, Tensor]]

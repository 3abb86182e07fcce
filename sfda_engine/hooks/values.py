"""The tensors that pass between the engine and hooks."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from torch import Tensor, nn
from torch.nn import functional as F

from sfda_engine.functional import weighted_mean

Mode = Literal["train", "paused", "eval", "statistics"]
Kind = Literal["weight", "norm", "other"]


@dataclass(frozen=True)
class Outputs:
    """The neck's (n, width) features and the classifier's (n, classes) logits, in float32.

    Attributes:
        backbone: The neck's input. After an eval pass, get it from `Context.backbone_features`.
        feature_maps: In a step, the outputs of the layers that the stage names.
    """

    features: Tensor
    logits: Tensor
    backbone: Tensor | None = None
    feature_maps: Mapping[str, Tensor] = field(default_factory=dict)

    @cached_property
    def probabilities(self) -> Tensor:
        return self.logits.softmax(dim=1)


@dataclass(frozen=True)
class Batch:
    """Some images of one stream.

    Attributes:
        rows: (n,) positions in the set.
        views: Normalised images, or the backbone's (n, width) features at `--depth head`.
    """

    rows: Tensor
    views: tuple[Tensor, ...]
    known_labels: Tensor | None

    @property
    def inputs(self) -> Tensor:
        """The first view."""
        return self.views[0]

    @property
    def labels(self) -> Tensor:
        """(n,) those of a labelled stream."""
        if self.known_labels is None:
            raise ValueError("this stream has no labels")
        return self.known_labels


@dataclass(frozen=True)
class PseudoLabels:
    """(n, classes) probabilities and (n,) weights. A weight of 0 abstains."""

    probabilities: Tensor
    weights: Tensor

    @property
    def classes(self) -> Tensor:
        """(n,) the likeliest class of each row."""
        return self.probabilities.argmax(dim=1)

    def relabelled(self, classes: Tensor) -> PseudoLabels:
        """Hard labels of (n,) `classes`, with these weights."""
        one_hot = self.probabilities.new_zeros(self.probabilities.shape)
        return PseudoLabels(one_hot.scatter_(1, classes[:, None], 1.0), self.weights)

    def cross_entropy(self, logits: Tensor) -> Tensor:
        """The weighted mean loss of (n, classes) logits against the likeliest classes."""
        losses = F.cross_entropy(logits, self.classes, reduction="none")
        return weighted_mean(losses, self.weights)


@dataclass
class Schedule:
    """What a stage's starting rates are multiplied by, at this step."""

    factor: float = 1.0


@dataclass
class Parameter:
    """A trained tensor and the stage's settings for it.

    Attributes:
        name: Its path, such as `backbone.conv1.weight`.
        part: `backbone`, `neck`, `classifier`, `adapters`, or the name of an extra module.
        role: `weight` for a convolution's or linear layer's weight (its direction, under weight
            normalisation), `norm` for a normalisation layer's scale or shift, or else `other`.
        active: What `partition_parameters` decided.
    """

    name: str
    part: str
    role: Kind
    value: nn.Parameter
    starting_rate: float
    momentum: float
    weight_decay: float
    schedule: Schedule
    active: Tensor | bool = True

    @property
    def rate(self) -> float:
        """Its learning rate at this step."""
        return self.starting_rate * self.schedule.factor

    @property
    def gradient(self) -> Tensor:
        """Only an update rule has it."""
        assert self.value.grad is not None
        return self.value.grad

"""The adaptable network, and the model that a run saves."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from pydantic import Field
from torch import Tensor, nn

from sfda_engine.data.classes import UNKNOWN
from sfda_engine.functional import entropy
from sfda_engine.hooks.head import Head, Layer
from sfda_engine.hooks.network import AdaptableNetwork
from sfda_engine.hooks.preprocessing import Preprocessing
from sfda_engine.model.layers import build_layers
from sfda_engine.model.origin import Origin
from sfda_engine.settings import Settings


class Architecture(Settings):
    """All that is needed to build a network again.

    Attributes:
        width: That of the backbone's output.
        cut: In a model that came whole, the layers that our head stands for. With none, the
            backbone gives the logits.
    """

    backbone: str
    arguments: dict[str, Any] = Field(default_factory=dict)
    width: int
    cut: tuple[str, ...] | None = None
    head: Head = Head()
    origin: Origin | None = None


class Network(AdaptableNetwork):
    """One that can be saved and exported. `carried` tensors only have to leave with it."""

    def __init__(self, backbone: nn.Module, architecture: Architecture, class_count: int) -> None:
        super().__init__()
        self.backbone = backbone
        self.architecture = architecture
        self.backbone_width, self.class_count = architecture.width, class_count
        self.channels_last = False
        self.carried: dict[str, Tensor] = {}
        self.replace_head(architecture.head)

    def came_with(self, files: dict[str, str]) -> None:
        """Keep the text files of its folder, to give them back."""
        origin = self.architecture.origin
        assert origin
        self.architecture = self.architecture.but(origin=origin.but(files=files))

    def replace_head(self, head: Head) -> None:
        self.architecture = self.architecture.but(head=head)
        self.neck, self.feature_width = build_layers(
            head.neck, self.architecture.width, self.class_count
        )
        self.classifier = self.new_classifier()

    def new_classifier(self) -> nn.Sequential:
        layers = self.architecture.head.classifier
        return build_layers(layers, self.feature_width, self.class_count)[0]

    def add_adapter(self) -> None:
        """Give a network with no neck something to adapt. Its outputs do not change."""
        classifier = self.classifier
        head = self.architecture.head
        self.replace_head(Head(neck=(Layer(kind="adapter"),), classifier=head.classifier))
        self.classifier = classifier


def load_weights(module: nn.Module, tensors: Mapping[str, Tensor]) -> None:
    """Load some or all of its state. Some modules, such as MNASNet, refuse a plain dict."""
    state = module.state_dict()
    state.update(tensors)
    module.load_state_dict(state)


def copied_weights(network: nn.Module, backbone: bool) -> dict[str, Tensor]:
    """Its state, with or without the `backbone`'s."""
    state = network.state_dict().items()
    return {
        key: value.clone() for key, value in state if backbone or not key.startswith("backbone.")
    }


class Model(nn.Module):
    """One network, or an ensemble, with all that it takes to label an image.

    Called on normalised (n, channels, size, size) images, it returns (n, classes) logits.

    Attributes:
        unknown_threshold: In an open-set model, the entropy above which the label is `unknown`.
    """

    def __init__(
        self,
        networks: Sequence[Network],
        classes: Sequence[str],
        preprocessing: Preprocessing,
        unknown_threshold: float | None = None,
    ) -> None:
        super().__init__()
        self.networks = list(networks)
        self.members = nn.ModuleList(networks)
        self.classes = list(classes)
        self.preprocessing = preprocessing
        self.unknown_threshold = unknown_threshold

    @property
    def labels(self) -> list[str]:
        """The names that `decide` indexes."""
        return self.classes if self.unknown_threshold is None else [*self.classes, UNKNOWN]

    def forward(self, images: Tensor) -> Tensor:
        return combine([network(images) for network in self.networks])


def combine(logits: Sequence[Tensor]) -> Tensor:
    """Logits of the mean probability of several (n, classes) logits."""
    if len(logits) == 1:
        return logits[0]
    return torch.stack([each.log_softmax(1) for each in logits]).logsumexp(0) - math.log(
        len(logits)
    )


@dataclass(frozen=True)
class Decisions:
    """Each image's (n,) label index and (n,) confidence."""

    labels: Tensor
    confidence: Tensor


def decide(probabilities: Tensor, unknown_threshold: float | None) -> Decisions:
    """The confidence of `unknown` is the entropy, as a share of its maximum."""
    classes = probabilities.shape[1]
    confidence, labels = probabilities.max(dim=1)
    if unknown_threshold is not None:
        entropies = entropy(probabilities)
        unknown = entropies > unknown_threshold
        labels = labels.masked_fill(unknown, classes)
        confidence = torch.where(unknown, entropies / math.log(classes), confidence)
    return Decisions(labels.cpu(), confidence.cpu())

"""What hooks see within an iteration."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from sfda_engine.model.modes import Mode, in_mode
from sfda_engine.model.network import Outputs
from sfda_engine.training.class_prior import ClassPrior
from sfda_engine.training.context import PseudoLabels
from sfda_engine.training.passes import Passes
from sfda_engine.training.stage import Setup, Stage


@dataclass(frozen=True)
class Batch:
    """Attributes:
    rows: (n,) positions in the set.
    views: Normalised images, or the backbone's (n, width) features at `--depth head`.
    """

    rows: Tensor
    views: tuple[Tensor, ...]
    known_labels: Tensor | None

    @property
    def inputs(self) -> Tensor:
        return self.views[0]

    @property
    def labels(self) -> Tensor:
        if self.known_labels is None:
            raise ValueError("this stream has no labels")
        return self.known_labels


@dataclass
class Step:
    """One iteration.

    Attributes:
        index: How many of the stage's `total` steps are done.
        modules: The stage's extra modules.
        figures: Where a hook may put scalars to be logged as their mean over the epoch.
    """

    setup: Setup
    stage: Stage
    epoch: int
    index: int
    total: int
    modules: Mapping[str, nn.Module]
    figures: dict[str, Tensor]
    _prior: ClassPrior
    _batches: Mapping[str, Batch]
    _labels: PseudoLabels | None
    _passes: Passes
    _shared: dict[tuple[int, Mode, bool], tuple[Tensor, Outputs]]

    @property
    def class_prior(self) -> Tensor:
        """(classes,) how common each class is taken to be."""
        return self._prior.read()

    @property
    def progress(self) -> float:
        """The share of the stage that is done, from 0 to just under 1."""
        return self.index / self.total

    def batch(self, stream: str = "target") -> Batch:
        return self._batches[stream]

    @property
    def pseudo_labels(self) -> PseudoLabels:
        """This epoch's labels for the batch of the `target` stream."""
        assert self._labels is not None
        rows = self.batch().rows
        return PseudoLabels(self._labels.probabilities[rows], self._labels.weights[rows])

    def forward(self, inputs: Tensor | None = None, mode: Mode = "train") -> Outputs:
        """Run the network on `inputs`, by default the target batch.

        Plugins that ask for the same tensor share one pass, until the next update.

        Args:
            mode: `train` is the phase's own modes. `paused` is those, with BatchNorm's running
                statistics left as they are. `eval` is eval mode throughout. `statistics` is eval
                mode, but BatchNorm's running statistics become the mean over the stage's steps.
        """
        inputs = self.batch().inputs if inputs is None else inputs
        key = (id(inputs), mode, torch.is_grad_enabled())
        if key not in self._shared:
            network = self._passes.network
            with in_mode(network, mode, self.index):
                encoded = self._passes.backbone(inputs)
                features = network.neck(encoded)
                # Holding `inputs` keeps its id from being reused.
                self._shared[key] = inputs, Outputs(features, network.classifier(features), encoded)
        return self._shared[key][1]

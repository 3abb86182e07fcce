"""What hooks see within an iteration."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

from torch import Tensor, nn

from sfda_engine.hooks.setup import Setup
from sfda_engine.hooks.stage import Stage
from sfda_engine.hooks.values import Batch, Mode, Outputs, Parameter, PseudoLabels


class Step(ABC):
    """One iteration.

    Attributes:
        index: How many of the stage's `total` steps are done.
        modules: The stage's extra modules.
        parameters: What the present phase updates.
        figures: Where a hook may put scalars to be logged as their mean over the epoch.
    """

    setup: Setup
    stage: Stage
    epoch: int
    index: int
    total: int
    modules: Mapping[str, nn.Module]
    parameters: Sequence[Parameter]
    figures: dict[str, Tensor]

    @property
    def progress(self) -> float:
        """The share of the stage that is done, from 0 to just under 1."""
        return self.index / self.total

    @property
    @abstractmethod
    def class_prior(self) -> Tensor:
        """(classes,) how common each class is taken to be."""

    @property
    @abstractmethod
    def pseudo_labels(self) -> PseudoLabels:
        """This epoch's labels for the batch of the `target` stream."""

    @abstractmethod
    def batch(self, stream: str = "target") -> Batch:
        """This iteration's images from one of the stage's streams."""

    @abstractmethod
    def forward(
        self,
        inputs: Tensor | None = None,
        mode: Mode = "train",
        weights: Mapping[str, Tensor] | None = None,
    ) -> Outputs:
        """Run the network on `inputs`, by default the target batch.

        Plugins that ask for the same tensor share one pass, until the next update.

        Args:
            mode: `train` is the phase's own modes. `paused` is those, with BatchNorm's running
                statistics left as they are. `eval` is eval mode throughout. `statistics` is eval
                mode, but BatchNorm's running statistics become the mean over the stage's steps.
            weights: For this pass only, other values for some of `parameters`, by name. Gradients
                flow through them.
        """

    @abstractmethod
    def teacher(self, inputs: Tensor | None = None, mode: Mode = "eval") -> Outputs:
        """As `forward`, but with the weights of the stage's `teacher`, and without gradients.

        With `paused`, it normalises by the batch's statistics.
        """

    @abstractmethod
    def gradients(self, loss: Tensor) -> dict[str, Tensor]:
        """A scalar's gradients for the `parameters` that it depends on, by name. Nothing moves."""

"""What hooks see between steps. Scoring labels are not within their reach."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

from torch import Tensor, nn

from sfda_engine.hooks.network import AdaptableNetwork
from sfda_engine.hooks.setup import Setup
from sfda_engine.hooks.stage import Role, Stage
from sfda_engine.hooks.values import Outputs, Parameter, PseudoLabels


class Context(ABC):
    """A run between two epochs.

    Attributes:
        epoch: How many of the stage's epochs are done.
        network: The one being adapted.
        target: The last eval pass over the whole target. Its rows are in random order, and are
            those that `Batch.rows` points to.
        modules: The stage's extra modules, once they are built.
        finished: The names of the stages that have run.
    """

    setup: Setup
    stage: Stage
    epoch: int
    network: AdaptableNetwork
    target: Outputs
    modules: Mapping[str, nn.Module]
    finished: Sequence[str]

    @property
    def guide(self) -> Tensor | None:
        """(n, width) the features that `--guide` gives the target."""
        return self.guide_features("target")

    @abstractmethod
    def guide_features(self, role: Role) -> Tensor | None:
        """The same for the `target` or the `labeled_target`."""

    @property
    @abstractmethod
    def guide_scores(self) -> Tensor | None:
        """(n, classes) the guide's logits for the class names, if it has a text tower.

        The names may mean nothing to it: see `functional.trust_in_names`.
        """

    @property
    @abstractmethod
    def class_prior(self) -> Tensor:
        """(classes,) how common each class is taken to be."""

    @property
    @abstractmethod
    def prior_settled(self) -> bool:
        """Whether that was given by the user or by `assume_prior`, and is no mere estimate."""

    @abstractmethod
    def assume_prior(self, shares: Tensor) -> None:
        """Make (classes,) shares the `class_prior` from now on, unless the user gave one.

        If `start_stage` does so and then skips its stage, that is undone.
        """

    @property
    @abstractmethod
    def narrow(self) -> bool:
        """Whether the target seems to be one class. BatchNorm then keeps its statistics."""

    @property
    @abstractmethod
    def blank(self) -> Tensor:
        """(n,) which of the target's images show next to nothing, beside the rest."""

    @abstractmethod
    def say(self, note: str) -> None:
        """Tell the user of a choice, now and in the run's `reason`."""

    @abstractmethod
    def affords(self, stage: Stage) -> bool:
        """Whether a stage fits in what is left of `--budget`."""

    @abstractmethod
    def sample(self, count: int) -> Tensor:
        """The rows of up to `count` target images, none of them blank or a copy of another."""

    @abstractmethod
    def parameters(self) -> list[Parameter]:
        """What this stage trains."""

    @abstractmethod
    def backbone_features(self) -> Tensor:
        """(n, width) what the backbone gave in the last eval pass."""

    @abstractmethod
    def evaluate(self, role: Role) -> tuple[Outputs, Tensor]:
        """Run an eval pass over a labelled set, and return its outputs and labels.

        The outputs include the `backbone`'s.
        """

    @abstractmethod
    def with_own_statistics(self, count: int | Tensor) -> Tensor:
        """Logits of the first `count` target images, or of those rows, if the BatchNorm layers in
        the stage's `batch_statistics` normalised by their statistics. The network does not change.
        """

    @abstractmethod
    def pseudo_labels(self, stage: Stage | None = None) -> PseudoLabels:
        """Run this stage's `pseudo_labels` hooks, as the engine does before each epoch.

        They see `stage` in place of the present one, if it is given.
        """

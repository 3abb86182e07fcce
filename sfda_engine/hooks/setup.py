"""What a plugin may know when it plans its stages."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sfda_engine.hooks.marks import ADAPT
from sfda_engine.hooks.preprocessing import Preprocessing
from sfda_engine.hooks.stage import Role, Stage, Stream
from sfda_engine.settings import Depth


@dataclass(frozen=True)
class Setup:
    """What is known of a run before it starts.

    Attributes:
        class_names: In the order of the model's outputs.
        sizes: How many images each set has. A set that the run lacks is absent.
        depth: How deep a stage trains unless it says otherwise.
        deepest: How deep it may go: more than `depth` only with `--depth auto`.
        prior_given: Whether the user stated the class prior, which is otherwise estimated.
        preprocessing: How an image becomes the network's input.
        small_backbone: Whether it is a digit net, which starts from random weights.
        trained: Whether the model came as a checkpoint, so that there is no `source` stage.
        guided: Whether the run has a `--guide`.
        online: Whether the target comes batch by batch, once, so that no hook may look ahead.
    """

    class_names: Sequence[str]
    sizes: Mapping[str, int]
    depth: Depth
    deepest: Depth
    prior_given: bool
    preprocessing: Preprocessing
    small_backbone: bool
    trained: bool
    open_set: bool = False
    guided: bool = False
    online: bool = False

    @property
    def classes(self) -> int:
        """How many the model has."""
        return len(self.class_names)

    @property
    def input_shape(self) -> tuple[int, int, int]:
        """(channels, height, width)."""
        return self.preprocessing.input_shape

    def by_backbone(self, given: float | None, *, small: float, otherwise: float) -> float:
        """A setting whose default differs on a digit net."""
        return given if given is not None else small if self.small_backbone else otherwise

    def epochs_to_see(self, images: int, *, of: Role = "target", at_most: int) -> int:
        """A length that follows the data: enough epochs to see `images`, from 2 to `at_most`."""
        return min(at_most, max(2, math.ceil(images / self.sizes[of])))

    def adapt_stage(self, **changes: Any) -> Stage:
        """The shared `adapt` stage with the default recipe, or with some fields changed."""
        return Stage(name=ADAPT, epochs=self.epochs_to_see(150_000, at_most=15)).but(**changes)

    def source_stage(self, **changes: Any) -> Stage:
        """The `source` stage with the default recipe, or with some fields changed."""
        cheap = self.small_backbone or self.depth == "head"
        images, at_most = (300_000, 30) if cheap else (20_000, 15)
        return Stage(
            name="source",
            epochs=self.epochs_to_see(images, of="source", at_most=at_most),
            streams={"source": Stream(data="source")},
            trains=("backbone", "neck", "classifier"),
            augment="jitter" if self.small_backbone else "crop",
        ).but(**changes)

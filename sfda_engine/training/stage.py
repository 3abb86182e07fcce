"""Stages, phases and streams: what the one loop is told to do, as plain data."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field
from torch import Tensor

from sfda_engine.data.augmentation import Augment
from sfda_engine.hookspecs import ADAPT, MAIN
from sfda_engine.model.layers import Head
from sfda_engine.settings import Depth, Settings

Role = Literal["source", "target", "labeled_target"]
Momentum = Annotated[float, Field(ge=0, lt=1)]


class Stream(Settings):
    """Shuffled batches from one set of images.

    Attributes:
        scale: Its batch size, as a multiple of the stage's.
        views: How many independently augmented views each image comes in.
        full_batches: Drop every short batch, and repeat a set that is smaller than one.
        rows: (n,) the part of the set to draw from; all of it by default.
        labels: (n,) labels for `rows`, in place of the set's own.
    """

    model_config = ConfigDict(arbitrary_types_allowed=True)

    data: Role
    scale: float = Field(default=1.0, gt=0)
    views: int = Field(default=1, ge=1)
    full_batches: bool = False
    rows: Tensor | None = None
    labels: Tensor | None = None


class Phase(Settings):
    """One kind of update within an iteration.

    Attributes:
        steps: The network's parts and the extra modules that it updates; by default all that
            the stage trains.
    """

    name: str = MAIN
    repeats: int = Field(default=1, ge=1)
    steps: tuple[str, ...] | None = None


class Recipe(Settings):
    """What `--set STAGE.key=value` may change."""

    epochs: int = Field(ge=0, description="Passes over the longest stream.")
    steps_per_epoch: int | None = Field(
        default=None, ge=1, description="A fixed length for an epoch."
    )
    batch_size: int = Field(default=64, ge=2, description="Images in a batch.")
    optimizer: Literal["nesterov", "sgd", "adam", "relative_adam"] = Field(
        default="nesterov",
        description="nesterov, sgd, adam, or relative_adam, whose rate is a share of each "
        "tensor's root mean square.",
    )
    learning_rate: float = Field(
        default=0.01, gt=0, description="The starting rate after the backbone."
    )
    backbone_rate: float | None = Field(
        default=None,
        ge=0,
        description="The backbone's rate, as a share of that: 0.1 if pretrained, or else 1.",
    )
    momentum: Momentum = Field(default=0.9, description="SGD's momentum, or Adam's first beta.")
    backbone_momentum: Momentum | None = Field(
        default=None, description="If the backbone's differs."
    )
    weight_decay: float = Field(default=1e-3, ge=0, description="L2 decay on every trained tensor.")
    cosine: bool = Field(default=False, description="Let the rates fall to 0 along a cosine.")
    warmup: float = Field(
        default=0, ge=0, lt=1, description="The share of the steps over which the rates rise."
    )
    rate_decay: float = Field(
        default=10, ge=0, description="a in the rate's factor (1 + a·t)^−0.75."
    )
    decay_steps: int | None = Field(
        default=None,
        ge=1,
        description="The steps over which t goes from 0 to 1, if not the stage's.",
    )
    rate_drop: float = Field(
        default=1,
        gt=0,
        le=1,
        description="After this share of the steps, the rates fall to a tenth.",
    )
    augment: Augment = Field(
        default="crop",
        description="none, crop (and flip), jitter (shifts and turns) or strong (colour too).",
    )

    def rate_factor(self, completed: int, total: int) -> float:
        """What the rates are multiplied by, with `completed` of `total` steps done."""
        time = completed / self.decay_steps if self.decay_steps else (completed + 1) / total
        factor = (1 + self.rate_decay * time) ** -0.75
        if self.cosine:
            factor *= (1 + math.cos(math.pi * completed / total)) / 2
        if completed + 1 < self.warmup * total:
            factor *= (completed + 1) / (self.warmup * total)
        return factor * (0.1 if completed >= self.rate_drop * total else 1)


class Stage(Recipe):
    """A recipe, with what it trains and on what.

    Attributes:
        trains: The network's parts that learn. The others stay fixed, in eval mode.
        depth: How much of the backbone that takes in; by default the run's `--depth`.
        head: In the `source` stage, a neck and classifier in place of the default ones.
        validate_source: Hold out a tenth of the source, and keep the weights that do best on it.
        batch_statistics: The share of BatchNorm layers, from the input on, that learn statistics.
            By default all that train do, unless the target is nearly one class.
        refresh_statistics: Whether those layers also take the plain target's statistics, before
            the first labels and after the last step: augmented batches have others.
        shared: Whether every plugin of the `adapt` stage takes part in this one too. The epochs,
            batch size and learning rate that a user gives `adapt` then apply to both.
        optional: Whether `start_stage` often skips it, so that the plan does not count on it.
        passes: Batches that go forward and back in an iteration, for the estimate of time, if
            that is not each stream's views for each phase's repeats.
    """

    name: str
    streams: dict[str, Stream] = Field(default_factory=lambda: {"target": Stream(data="target")})
    phases: tuple[Phase, ...] = (Phase(),)
    trains: tuple[Literal["backbone", "neck", "classifier"], ...] = ("backbone", "neck")
    depth: Depth | None = None
    head: Head | None = None
    validate_source: bool = False
    batch_statistics: Annotated[float, Field(ge=0, le=1)] | None = None
    refresh_statistics: bool = False
    shared: bool = False
    optional: bool = False
    passes: float | None = None


@dataclass(frozen=True)
class Setup:
    """What is known of a run before it starts.

    Attributes:
        classes: How many the model has.
        sizes: How many images each set has. A set that the run lacks is absent.
        depth: How deep a stage trains unless it says otherwise.
        deepest: How deep it may go: more than `depth` only with `--depth auto`.
        prior_given: Whether the user stated the classes' shares, which are otherwise estimated.
        input_shape: (channels, height, width).
        small_backbone: Whether it is a digit net, which starts from random weights.
        trained: Whether the model came as a checkpoint, so that there is no `source` stage.
    """

    classes: int
    sizes: Mapping[str, int]
    depth: Depth
    deepest: Depth
    prior_given: bool
    input_shape: tuple[int, int, int]
    small_backbone: bool
    trained: bool
    open_set: bool = False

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

"""Stages, phases and streams: what the one loop is told to do, as plain data."""

import math
from typing import Annotated, Literal

from pydantic import ConfigDict, Field
from torch import Tensor

from sfda_engine.functional.augmentation import Augment
from sfda_engine.hooks.head import Head
from sfda_engine.hooks.marks import MAIN
from sfda_engine.settings import Depth, Settings

Role = Literal["source", "target", "labeled_target"]
Momentum = Annotated[float, Field(ge=0, lt=1)]


class Stream(Settings):
    """Shuffled batches from one set of images.

    Attributes:
        scale: Its batch size, as a multiple of the stage's.
        views: How many views each image comes in, under the stage's `augment`. Or an augmentation
            for each view: one of `augment`'s values, or a name from the `augmentations` hook.
        full_batches: Drop every short batch, and repeat a set that is smaller than one.
        in_order: Do not shuffle, and drop no image: a very short last batch joins the one before.
        rows: (n,) the part of the set to draw from; all of it by default.
        labels: (n,) labels for `rows`, in place of the set's own.
    """

    model_config = ConfigDict(arbitrary_types_allowed=True)

    data: Role
    scale: float = Field(default=1.0, gt=0)
    views: Annotated[int, Field(ge=1)] | Annotated[tuple[str, ...], Field(min_length=1)] = 1
    full_batches: bool = False
    in_order: bool = False
    rows: Tensor | None = None
    labels: Tensor | None = None

    def augmentations(self, usual: Augment) -> tuple[str, ...]:
        return (usual,) * self.views if isinstance(self.views, int) else self.views


class Phase(Settings):
    """One kind of update within an iteration.

    Attributes:
        repeats: With 0, the phase is known to `@during`, and does not run.
        steps: The network's parts, extra modules and `adapters` that it updates; by default
            all that the stage trains.
    """

    name: str = MAIN
    repeats: int = Field(default=1, ge=0)
    steps: tuple[str, ...] | None = None


class Recipe(Settings):
    """What `--set STAGE.key=value` may change."""

    epochs: int = Field(ge=0, description="Passes over the longest stream.")
    steps_per_epoch: int | None = Field(
        default=None, ge=1, description="A fixed length for an epoch."
    )
    batch_size: int = Field(default=64, ge=2, description="Images in a batch.")
    optimizer: Literal["nesterov", "sgd", "adam", "adamw", "relative_adam"] = Field(
        default="nesterov",
        description="nesterov, sgd, adam, adamw, or relative_adam, whose rate is a share of "
        "each tensor's root mean square.",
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
    weight_decay: float = Field(
        default=1e-3, ge=0, description="On every trained tensor: L2, or decoupled in adamw."
    )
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
        teacher: The momentum of a moving average of the network, for `step.teacher`. It starts
            as the network, and follows it after every iteration.
        keep_teacher: Whether that average replaces the network after the stage's last step.
        feature_maps: Layers, by their names in `network.named_modules()`, whose outputs
            `step.forward` also returns.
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
    teacher: Momentum | None = None
    keep_teacher: bool = False
    feature_maps: tuple[str, ...] = ()
    shared: bool = False
    optional: bool = False
    passes: float | None = None

    @property
    def on_features(self) -> bool:
        """Whether it trains on the frozen backbone's cached features, and sees no pixels."""
        return self.depth == "head"

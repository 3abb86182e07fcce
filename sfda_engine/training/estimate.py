"""How long a plan will take, from a few timed batches."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch

from sfda_engine import ranks
from sfda_engine.hooks.marks import SOURCE
from sfda_engine.hooks.setup import Setup
from sfda_engine.hooks.stage import Stage
from sfda_engine.model.network import Network
from sfda_engine.model.runtime import Runtime
from sfda_engine.training.sampling import batch_size, steps_per_epoch

_SECONDS_PER_UPDATE = 1.5e-3
_SQUARE = 512
_PRODUCTS_PER_LOGIT = 400
"""A softmax and an entropy take as long as this many multiply-adds, for each of their values."""
_BACKWARD_COST = 2.4
"""A backward pass through the whole backbone, with its update, in forward passes."""


def seconds_per_image(network: Network, runtime: Runtime, exact: bool) -> float:
    count = min(128, max(ranks.count(), runtime.eval_batch // 2))
    pixels = torch.zeros(count, *runtime.preprocessing.stored_shape, dtype=torch.uint8)
    network.eval()
    times: list[float] = []
    # The first passes set up kernels and memory, and for a small net that is most of their time.
    while ranks.from_leader(len(times) < 2 or (sum(times) < 0.1 and len(times) < 6)):
        started = time.perf_counter()
        runtime.encode(network, pixels, exact).cpu()
        times.append(time.perf_counter() - started)
    return min(times) / count


def _seconds_per_product(runtime: Runtime) -> float:
    square, times = torch.ones(_SQUARE, _SQUARE, device=runtime.device), []
    for _ in range(3):
        started = time.perf_counter()
        (square @ square)[0, 0].item()
        times.append(time.perf_counter() - started)
    return min(times) / _SQUARE**3


@dataclass(frozen=True)
class Costs:
    """Rough seconds.

    Attributes:
        exact: Of one image's pass through the backbone, and `forward`, the same as in training.
        head: Of one image's pass through the head, with what is computed from its logits.
        pseudo_labels: Of one round, by the stage's name.
    """

    setup: Setup
    exact: float
    forward: float
    head: float = 0
    pseudo_labels: Mapping[str, float] = field(default_factory=dict)

    @classmethod
    def measure(
        cls, setup: Setup, network: Network, runtime: Runtime, work: Mapping[str, float]
    ) -> Costs:
        exact = seconds_per_image(network, runtime, exact=True)
        mixed, product = runtime.bfloat16 and setup.deepest != "head", _seconds_per_product(runtime)
        weights = sum(
            x.numel() for part in (network.neck, network.classifier) for x in part.parameters()
        )
        return cls(
            setup,
            exact,
            seconds_per_image(network, runtime, False) if mixed else exact,
            product * (weights + _PRODUCTS_PER_LOGIT * setup.classes),
            {stage: product * each for stage, each in work.items()},
        )

    def step(self, stage: Stage) -> float:
        updates, streams = sum(phase.repeats for phase in stage.phases), stage.streams.values()
        images = updates * sum(batch_size(stage, s) * len(s.augmentations("none")) for s in streams)
        backward = _BACKWARD_COST * (1 if stage.depth == "all" else 0.4)
        backbone = self.forward * (1 + backward * ("backbone" in stage.trains))
        per_image = self.head * (1 + _BACKWARD_COST) + (0 if stage.on_features else backbone)
        counted = stage.passes * stage.batch_size if stage.passes else images
        return updates * _SECONDS_PER_UPDATE + per_image * counted

    def labelling(self, stage: Stage) -> float:
        """An epoch's pseudo-labels and its eval pass."""
        per_image = self.head + (0 if stage.on_features else self.forward)
        images = self.setup.sizes["target"] if stage.name != SOURCE and stage.trains else 0
        return per_image * images + self.pseudo_labels.get(stage.name, 0)

    def last_pass(self, stage: Stage) -> float:
        """The exact pass over the scored sets that follows a stage which changes the backbone."""
        scored = sum(
            n for role, n in self.setup.sizes.items() if role.startswith(("target", "eval"))
        )
        return 0.0 if stage.on_features else self.exact * scored

    def stage(self, stage: Stage) -> float:
        sizes = {
            name: self.setup.sizes.get(stream.data, 0) if stream.rows is None else len(stream.rows)
            for name, stream in stage.streams.items()
        }
        epoch = steps_per_epoch(stage, sizes) * self.step(stage) + self.labelling(stage)
        return stage.epochs * epoch

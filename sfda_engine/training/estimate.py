"""How long a plan will take, from a few timed batches."""

import time
from dataclasses import dataclass

import torch

from sfda_engine import ranks
from sfda_engine.hooks.marks import SOURCE
from sfda_engine.hooks.setup import Setup
from sfda_engine.hooks.stage import Stage
from sfda_engine.model.network import Network
from sfda_engine.model.runtime import Runtime
from sfda_engine.training.sampling import batch_size, steps_per_epoch

_SECONDS_PER_UPDATE = 1.5e-3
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


@dataclass(frozen=True)
class Costs:
    """Rough seconds, from those of one image's forward pass: `exact`, and as in training."""

    setup: Setup
    exact: float
    forward: float

    @classmethod
    def measure(cls, setup: Setup, network: Network, runtime: Runtime) -> "Costs":
        exact = seconds_per_image(network, runtime, exact=True)
        mixed = runtime.bfloat16 and setup.deepest != "head"
        return cls(setup, exact, seconds_per_image(network, runtime, False) if mixed else exact)

    def step(self, stage: Stage) -> float:
        updates = sum(phase.repeats for phase in stage.phases)
        if stage.on_features:
            return updates * _SECONDS_PER_UPDATE
        images = updates * sum(
            batch_size(stage, s) * len(s.augmentations("none")) for s in stage.streams.values()
        )
        backward = _BACKWARD_COST * (1 if stage.depth == "all" else 0.4)
        per_image = self.forward * (1 + backward * ("backbone" in stage.trains))
        return updates * _SECONDS_PER_UPDATE + per_image * (
            stage.passes * stage.batch_size if stage.passes else images
        )

    def labelling(self, stage: Stage) -> float:
        on_pixels = stage.name != SOURCE and stage.trains and not stage.on_features
        return self.forward * self.setup.sizes["target"] if on_pixels else 0.0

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

"""How long a plan will take, from a few timed batches."""

import time
from collections.abc import Callable, Sequence

import torch

from sfda_engine.hookspecs import SOURCE
from sfda_engine.model.network import Network
from sfda_engine.model.runtime import Runtime
from sfda_engine.training.sampling import batch_size, steps_per_epoch
from sfda_engine.training.stage import Setup, Stage

_SECONDS_PER_UPDATE = 1e-3
_BACKWARD_COST = 3.2
"""A backward pass through the whole backbone, with its update, in forward passes."""


def seconds_per_image(network: Network, runtime: Runtime, exact: bool) -> float:
    side, channels = runtime.preprocessing.stored_size, runtime.preprocessing.channels
    pixels = torch.zeros(min(64, runtime.eval_batch), side, side, channels, dtype=torch.uint8)
    network.eval()
    return _quickest(lambda: runtime.encode(network, pixels, exact).cpu()) / len(pixels)


def _quickest(work: Callable[[], object]) -> float:
    times = []
    for _ in range(2):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return min(times)


def estimate_seconds(
    stages: Sequence[Stage], setup: Setup, network: Network, runtime: Runtime
) -> tuple[float, list[float]]:
    """Rough times for the first pass over the data, and for each stage."""
    exact = seconds_per_image(network, runtime, exact=True)
    on_pixels = any(stage.depth != "head" for stage in stages)
    forward = (
        seconds_per_image(network, runtime, False) if runtime.bfloat16 and on_pixels else exact
    )
    target = setup.sizes.get("target", 0)
    first_pass = exact * (sum(setup.sizes.values()) if setup.depth == "head" else target)
    times = []
    for stage in stages:
        sizes = {name: setup.sizes.get(stream.data, 0) for name, stream in stage.streams.items()}
        updates = sum(phase.repeats for phase in stage.phases)
        images = sum(batch_size(stage, s) * s.views for s in stage.streams.values()) * updates
        if stage.passes:
            images = round(stage.passes * stage.batch_size)
        step = updates * _SECONDS_PER_UPDATE
        labelling = 0.0
        if stage.depth != "head":
            share = 1 if stage.depth == "all" else 0.4
            step += images * forward * (1 + _BACKWARD_COST * share * ("backbone" in stage.trains))
            labelling = forward * target * (stage.name != SOURCE and bool(stage.trains))
        times.append(stage.epochs * (steps_per_epoch(stage, sizes) * step + labelling))
    return first_pass, times

"""Choosing the source model on held-out source images."""

from typing import Any

import torch

from sfda_engine.data.bank import Domain
from sfda_engine.training.passes import Passes
from sfda_engine.training.sampling import derived_seed

_CHECKS = 10
_FEWEST_TO_SPLIT = 100


def hold_out(source: Domain, seed: int) -> tuple[Domain, Domain | None]:
    """A random nine tenths and the other tenth. A tenth of very few images tells nothing."""
    if len(source) < _FEWEST_TO_SPLIT:
        return source, None
    generator = torch.Generator().manual_seed(derived_seed(seed, "validation"))
    order = torch.randperm(len(source), generator=generator)
    held = len(source) // 10
    return source.subset(order[held:]), source.subset(order[:held])


def is_due(completed: int, total: int) -> bool:
    return completed == total or completed % max(1, total // _CHECKS) == 0


def validate(passes: Passes, held: Domain, best: dict[str, Any]) -> None:
    """Keep the present weights in `best` unless earlier ones scored higher."""
    assert held.labels is not None
    labels = held.labels if held.labels.ndim == 1 else held.labels.argmax(dim=1)
    predicted = passes.evaluate(held, exact=False).logits.argmax(dim=1).cpu()
    accuracy = 100 * (predicted == labels).double().mean().item()
    if accuracy >= best.get("accuracy", 0):
        best.update(accuracy=accuracy, weights=passes.copied_weights())

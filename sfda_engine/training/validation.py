"""Choosing the source model on held-out source images."""

from collections.abc import Mapping
from typing import Any

import torch

from sfda_engine.data.image_cache import Domain
from sfda_engine.hooks.stage import Stage
from sfda_engine.model.network import Network, copied_weights, load_weights
from sfda_engine.training.inputs import PixelInputs
from sfda_engine.training.sampling import generator

_CHECKS = 10
_FEWEST_TO_SPLIT = 100
"""A tenth of fewer images tells nothing."""


class Validation:
    """It owns the `best` source model so far: its `accuracy` and `weights`."""

    def __init__(self) -> None:
        self.best: dict[str, Any] = {}
        self._held: Domain | None = None

    def state_dict(self) -> dict[str, Any]:
        return self.best

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.best = state

    def hold_out(
        self, stage: Stage, domains: Mapping[str, Domain], seed: int
    ) -> Mapping[str, Domain]:
        """What is left for the stage to train on."""
        self._held = domains.get("validation") if stage.validate_source else None
        if not stage.validate_source or self._held or len(domains["source"]) < _FEWEST_TO_SPLIT:
            return domains
        source = domains["source"]
        order = torch.randperm(len(source), generator=generator(seed, "validation"))
        self._held = source.subset(order[: len(source) // 10])
        return {**domains, "source": source.subset(order[len(self._held) :])}

    def is_due(self, completed: int, total: int) -> bool:
        return bool(self._held) and (completed == total or not completed % max(1, total // _CHECKS))

    def validate(self, inputs: PixelInputs) -> None:
        """Keep the present weights unless earlier ones scored higher."""
        held = self._held
        assert held and held.labels is not None
        labels = held.labels if held.labels.ndim == 1 else held.labels.argmax(dim=1)
        predicted = inputs.evaluate(held, exact=False).logits.argmax(dim=1).cpu()
        accuracy = 100 * (predicted == labels).double().mean().item()
        if accuracy >= self.best.get("accuracy", 0):
            weights = copied_weights(inputs.network, backbone=not inputs.on_features)
            self.best = {"accuracy": accuracy, "weights": weights}

    def figures(self) -> dict[str, float]:
        return {"source_accuracy": self.best["accuracy"]} if self._held and self.best else {}

    def keep_best(self, network: Network) -> None:
        if "weights" in self.best:
            load_weights(network, self.best.pop("weights"))

"""One run of a table, and its scores."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import safetensors
import torch
from torch import Tensor

from sfda_engine.results import scores
from sfda_engine.results.folder import RunFolder
from sfda_engine.results.summary import Result


@dataclass(frozen=True)
class Cell:
    """A finished run, or why it failed.

    Attributes:
        predictions: Which of its labels it is scored by: `after`, `online`, or the `guide`'s.
        per_class: Whether its score is the mean over classes.
        gain: Whether its score is a gain, with each class weighted as in the target.
        target_labels: (n,) all the true labels of the images that it adapted to.
        counts_labelled: Whether those that it trained on score too.
    """

    result: Result | None
    error: str = ""
    predictions: str = "after"
    per_class: bool = False
    gain: bool = False
    target_labels: Tensor | None = field(default=None, compare=False)
    counts_labelled: bool = False

    def read(self, *names: str) -> dict[str, Tensor]:
        """Those of these tensors that the run kept."""
        if self.result is None:
            return {}
        with safetensors.safe_open(RunFolder(self.result.folder).probabilities, "pt") as file:
            return {name: file.get_tensor(name) for name in {*names} & {*file.keys()}}

    def _scored(self, predictions: str) -> tuple[Tensor, Tensor] | None:
        kept = self.read(predictions, "truth")
        truth = self.target_labels if self.counts_labelled else kept.get("truth")
        return (kept[predictions], truth) if predictions in kept and truth is not None else None

    @cached_property
    def class_accuracies(self) -> dict[int, float]:
        scored = self._scored(self.predictions)
        return scores.class_accuracies(*scored) if scored else {}

    @cached_property
    def score(self) -> float | None:
        if self.gain:
            return self.weighted_gain(alike=False)
        if scored := self._scored(self.predictions):
            return (scores.mean_class_accuracy if self.per_class else scores.accuracy)(*scored)
        if self.result is None or self.predictions != "after":
            return None
        # A cell of the first release kept no labels.
        result = self.result
        return result.mean_class_accuracy_after if self.per_class else result.accuracy_after

    def weighted_gain(self, alike: bool) -> float | None:
        """In points, over the target's classes: as common as they are there, or all `alike`."""
        before, after = replace(self, predictions="before").class_accuracies, self.class_accuracies
        if not after or self.target_labels is None:
            return None
        classes = torch.tensor(list(after))
        weights = (
            (self.target_labels == classes[:, None]).sum(dim=1).clamp_max(1 if alike else 2**62)
        )
        gains = torch.tensor([after[k] - before[k] for k in after], dtype=torch.float64)
        return float((weights * gains).sum() / weights.sum()) if weights.any() else None

    @property
    def stopped(self) -> bool:
        """Whether the guard stopped it, or would have."""
        return bool(self.result and self.result.guard_warning) and self.predictions != "guide"

    def __str__(self) -> str:
        if self.result is None or self.score is None:
            return f"failed. {self.error or 'The target has no labels to score with.'}"
        warning = f" (the guard: {self.result.guard_warning})" * self.stopped
        return f"{self.score:{'+' * self.gain}.1f}{warning}"

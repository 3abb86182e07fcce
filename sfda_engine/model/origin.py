"""The layout that imported weights came in, so that they can leave in it."""

from collections import OrderedDict
from collections.abc import Mapping, Sequence

import torch
from pydantic import Field
from torch import Tensor

from sfda_engine.settings import Settings

CARRIED = "carried."
"""Starts our key for a tensor that came along and is no part of the network."""


class Slice(Settings):
    """A final layer's tensor, as a part of our one classifier's.

    Attributes:
        first_column: Where its inputs start among the classifier's.
        scale: The number of layers that are averaged, for a weight.
    """

    shape: tuple[int, ...]
    first_column: int = 0
    scale: int = 1

    def of(self, ours: Tensor) -> Tensor:
        if self.shape[0] == 1:  # One logit, for the second of two classes.
            ours = ours[1:] - ours[:1]
        if ours.ndim == 2:
            ours = ours.narrow(1, self.first_column, self.shape[1])
        return (self.scale * ours).reshape(self.shape)


class Origin(Settings):
    """Attributes:
    keys: From each key as it came to ours. `FILE/key` belongs to one file of a folder.
    dtypes, slices: By the key as it came, where its tensor differs from ours.
    versions: A state dict's `_metadata`, without which some modules refuse to load it.
    files: The text files of the folder that it came in, by name.
    """

    keys: dict[str, str]
    dtypes: dict[str, str] = Field(default_factory=dict)
    slices: dict[str, Slice] = Field(default_factory=dict)
    versions: dict[str, int] = Field(default_factory=dict)
    files: dict[str, str] = Field(default_factory=dict)

    def restored(self, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
        theirs: OrderedDict[str, Tensor] = OrderedDict()
        for key, ours in self.keys.items():
            value = self.slices[key].of(state[ours]) if key in self.slices else state[ours]
            dtype = getattr(torch, self.dtypes[key]) if key in self.dtypes else value.dtype
            theirs[key] = value.to(dtype, copy=True)
        if self.versions:
            versions = {path: {"version": number} for path, number in self.versions.items()}
            theirs._metadata = versions  # type: ignore[attr-defined]
        return theirs


def module_versions(state: Mapping[str, Tensor]) -> dict[str, int]:
    """1 is every module's default."""
    versions = {path: of.get("version") for path, of in getattr(state, "_metadata", {}).items()}
    return {path: n for path, n in versions.items() if isinstance(n, int) and n != 1}


def merged_layers(weights: Sequence[Tensor], biases: Sequence[Tensor]) -> dict[str, Tensor]:
    """The one linear layer that gives the mean of several on their inputs side by side. A single
    logit z becomes the pair (−z/2, z/2), whose softmax is its sigmoid."""
    layer = {"weight": torch.cat([weight.flatten(1).float() for weight in weights], dim=1)}
    layer |= {"bias": torch.stack(list(biases)).float().sum(dim=0)} if biases else {}
    return {
        name: (torch.cat([-value, value]) / 2 if len(value) == 1 else value) / len(weights)
        for name, value in layer.items()
    }

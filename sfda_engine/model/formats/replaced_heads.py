"""Reading a head that a model's owner wrote, from its tensors alone."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import islice, pairwise, permutations
from typing import Any

from torch import Tensor

from sfda_engine.data.classes import natural_order
from sfda_engine.errors import InputError, some
from sfda_engine.hooks.head import Layer
from sfda_engine.model.assembly import Parts

_IMAGENET_CLASSES = 1000
_MOST_ORDERS = 24
"""Every order of four modules. A head has no more."""


@dataclass(frozen=True)
class _Found:
    path: str
    layer: Layer
    inputs: int
    outputs: int


def read_head(
    inner: Mapping[str, Tensor],
    outer: Mapping[str, Tensor],
    width: int,
    activation: str | None,
    origin: str,
) -> Parts:
    """`inner` stands in the place of the library's classifier, and `outer` beside the backbone."""
    tensors = {**inner, **outer}
    first, rest = (_layers(each, origin) for each in (inner, outer))
    chain, carried = _chained(first, rest, width), []
    if not chain and [found.outputs for found in first] == [_IMAGENET_CLASSES]:
        chain, carried = _chained([], rest, width), list(inner)  # Left in, and never called.
    if not chain:
        shapes = some((f"{x.path} ({x.inputs} → {x.outputs})" for x in (*first, *rest)), 8)
        raise InputError(
            f"{origin} has no single chain of layers from the backbone's {width} features to the "
            f"classes: it has {shapes or 'no classifier'}. Check --backbone, or pass the "
            "nn.Module to sfda_engine.adapt."
        )
    neck: list[Layer] = []
    keys: dict[str, str] = {}
    waiting = False
    for found, following in pairwise(chain):
        own = (key for key in tensors if key.rpartition(".")[0] == found.path)
        keys |= {key: f"neck.{len(neck)}.{key.rpartition('.')[2]}" for key in own}
        neck.append(found.layer)
        waiting |= found.layer.kind == "linear"
        if waiting and activation != "none" and _has_room(found, following):
            neck.append(Layer(kind=activation or "relu"))  # type: ignore[arg-type]
            waiting = False
    return Parts(keys, [f"{chain[-1].path}.weight"], tuple(neck), carried)


def in_words(neck: Sequence[Layer], width: int) -> str:
    return " → ".join([str(width), *(str(layer.width or layer.kind) for layer in neck), "classes"])


def _layers(tensors: Mapping[str, Tensor], origin: str) -> list[_Found]:
    modules: dict[str, dict[str, Tensor]] = {}
    for key, value in tensors.items():
        path, _, name = key.rpartition(".")
        modules.setdefault(path, {})[name] = value
    layers = []
    for path, own in modules.items():
        names, weight = own.keys() - {"num_batches_tracked"}, own.get("weight")
        shape = [] if weight is None else list(weight.shape)
        kind: Any = None
        if len(shape) == 2 and names <= {"weight", "bias"}:
            layer = Layer(kind="linear", width=shape[0], bias="bias" in own)
            layers.append(_Found(path, layer, shape[1], shape[0]))
            continue
        if len(shape) == 1 and names == {"weight", "bias", "running_mean", "running_var"}:
            kind = "batch_norm"
        elif len(shape) == 1 and names == {"weight", "bias"}:
            kind = "layer_norm"
        if not kind:
            raise InputError(
                f"{origin} has the extra tensors {some(f'{path}.{n}'.lstrip('.') for n in own)}, "
                "which may change its outputs. Pass the nn.Module to sfda_engine.adapt."
            )
        layers.append(_Found(path, Layer(kind=kind), shape[0], shape[0]))
    return layers


def _chained(first: list[_Found], rest: list[_Found], width: int) -> list[_Found] | None:
    """The order in which the widths fit. A safetensors file keeps no order of its own."""
    modules: dict[str, list[_Found]] = {}
    for found in rest:
        parent, index = _place(found)
        modules.setdefault(found.path if index is None else parent, []).append(found)
    for order in islice(permutations(modules.values()), _MOST_ORDERS):
        chain = [
            found
            for module in (first, *order)
            for found in sorted(module, key=lambda found: natural_order(found.path))
        ]
        fits = [found.inputs for found in chain] == [width, *(x.outputs for x in chain[:-1])]
        if fits and chain[-1].layer.kind == "linear":
            return chain
    return None


def _place(found: _Found) -> tuple[str, int | None]:
    """Its parent, and its index if that is a Sequential."""
    parent, _, name = found.path.rpartition(".")
    return parent, int(name) if name.isdecimal() else None


def _has_room(found: _Found, following: _Found) -> bool:
    """Whether an activation stands between them. In a Sequential, it takes up an index."""
    (parent, index), (next_parent, next_index) = _place(found), _place(following)
    if parent == next_parent and index is not None and next_index is not None:
        return next_index > index + 1
    return following.layer.kind == "linear"

"""Putting a network together from another model's parts, strictly."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

import torch
from torch import Tensor, nn

from sfda_engine.errors import InputError, some
from sfda_engine.hooks.head import Head, Layer
from sfda_engine.hooks.preprocessing import Preprocessing
from sfda_engine.model import backbones
from sfda_engine.model.network import Architecture, Network, load_weights
from sfda_engine.model.origin import CARRIED, Origin, Slice, merged_layers, module_versions
from sfda_engine.settings import validated

RESEARCH_RESIZE = {"resize": "squash", "interpolation": "bilinear", "crop": 0.875}
"""How domain adaptation's papers prepare photos."""
_LARGEST_DIGIT = 64
"""Images up to this side are mostly digits and letters, which a mirror changes."""


@dataclass(frozen=True)
class Imported:
    """A network, with its class names if it came with any, and where it came from in words."""

    network: Network
    preprocessing: Preprocessing
    description: str
    classes: list[str] | None = None


@dataclass(frozen=True)
class ModelOptions:
    """What the user said of a model. `images` holds the fields of `Preprocessing` that they set."""

    backbone: str | None = None
    images: Mapping[str, Any] = field(default_factory=dict)
    backbone_argument: Mapping[str, Any] = field(default_factory=dict)
    weights: str | None = None
    head_activation: str | None = None

    def allow_only(self, subject: str, *names: str) -> None:
        for name in (each.name for each in fields(self)):
            if getattr(self, name) and name not in ("images", *names):
                raise InputError(f"--{name.replace('_', '-')} does not apply to {subject}.")


def settled_preprocessing(usual: Mapping[str, Any], chosen: Mapping[str, Any]) -> Preprocessing:
    fields = {**usual, **chosen}
    if fields.get("channels") == 1:
        for name in {"mean", "std"} - set(chosen):
            if len(fields[name]) > 1:
                fields[name] = [round(sum(fields[name]) / len(fields[name]), 3)]
    if "white_level" in chosen:
        fields["clip"] = True
    settled = validated(Preprocessing, fields)
    return validated(Preprocessing, {"flip": max(settled.size) > _LARGEST_DIGIT, **fields})


def build_network(
    name: str, head: Head, class_count: int, preprocessing: Preprocessing, pretrained: bool = False
) -> Network:
    """A library's backbone under a head of ours."""
    arguments = backbones.usual_arguments(name, preprocessing)
    backbone = backbones.build_backbone(name, arguments, pretrained)
    width = backbones.feature_width(backbone, preprocessing)
    architecture = Architecture(backbone=name, arguments=arguments, width=width, head=head)
    return Network(backbone, architecture, class_count)


@dataclass
class Parts:
    """Which of a state dict's keys go where.

    Attributes:
        keys: From their key to ours, for the backbone and the `neck`.
        final: The weight's key in each final layer. With none, the backbone gives the logits.
        carried: Keys that are no part of the network.
        twins: From each key of a second copy of the model to that of the first.
    """

    keys: dict[str, str]
    final: Sequence[str] = ()
    neck: tuple[Layer, ...] = ()
    carried: Sequence[str] = ()
    twins: Mapping[str, str] = field(default_factory=dict)


def assembled(
    backbone: nn.Module,
    architecture: Architecture,
    tensors: Mapping[str, Tensor],
    parts: Parts,
    origin: str,
) -> Network:
    """A network of `backbone` and of `tensors`, which remembers how they came."""
    keys = parts.keys | {key: f"{CARRIED}{n}" for n, key in enumerate(parts.carried)}
    state, slices = {ours: tensors[key] for key, ours in keys.items()}, {}
    biases = [bias for key in parts.final if (bias := f"{key[:-6]}bias") in tensors]
    column = 0
    for key in parts.final:
        slices[key] = Slice(shape=tensors[key].shape, first_column=column, scale=len(parts.final))
        column += tensors[key].shape[1]
    slices |= {key: Slice(shape=tensors[key].shape) for key in biases}
    keys |= {key: f"classifier.0.{key.rpartition('.')[2]}" for key in slices}
    if parts.final:
        layer = merged_layers(*([tensors[key] for key in each] for each in (parts.final, biases)))
        state |= {f"classifier.0.{name}": value for name, value in layer.items()}
    last = Layer(kind="linear", bias=bool(biases)) if parts.final else Layer(kind="identity")
    count = len(state["classifier.0.weight"]) if parts.final else architecture.width
    if count < 2:
        raise InputError(f"{origin} has a single output, and does not end in a linear layer.")
    network = Network(
        backbone, architecture.but(head=Head(neck=parts.neck, classifier=(last,))), count
    )
    keys |= {twin: keys[key] for twin, key in parts.twins.items()}
    slices |= {twin: slices[key] for twin, key in parts.twins.items() if key in slices}
    load_strictly(network, state, layout_of(tensors, keys).but(slices=slices), origin)
    return network


def layout_of(tensors: Mapping[str, Tensor], keys: Mapping[str, str]) -> Origin:
    usual = (torch.float32, torch.int64)
    return Origin(
        keys={key: keys[key] for key in tensors},
        dtypes={
            k: str(v.dtype)[len("torch.") :] for k, v in tensors.items() if v.dtype not in usual
        },
        versions=module_versions(tensors),
    )


def load_strictly(network: Network, state: dict[str, Tensor], layout: Origin, origin: str) -> None:
    network.carried = {key: state.pop(key) for key in list(state) if key.startswith(CARRIED)}
    expected = network.state_dict()
    shared = [key for key in expected if key in state]
    faults = {
        # Older files lack BatchNorm's counter, which no output depends on.
        "lacks": [k for k in expected if k not in state and not k.endswith("num_batches_tracked")],
        "has the extra tensors": [key for key in state if key not in expected],
        "has other shapes for": [key for key in shared if state[key].shape != expected[key].shape],
        # A library may use infinities itself, as bounds that are not set.
        "has non-finite values in": [
            key
            for key in shared
            if not state[key].isfinite().all() and not expected[key].isinf().any()
        ],
    }
    found = [
        f"{fault} {some((key.removeprefix('backbone.') for key in keys), 3)}"
        for fault, keys in faults.items()
        if keys
    ]
    if found:
        raise InputError(
            f"{origin} is not a whole {backbones.family(network.architecture.backbone)}: it "
            f"{'; it '.join(found)}. Check --backbone and --image-size."
        )
    load_weights(network, state)
    network.architecture = network.architecture.but(origin=layout)

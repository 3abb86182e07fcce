"""Putting a network together for an importer."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from sfda_engine.data.preprocessing import Preprocessing
from sfda_engine.model import backbones
from sfda_engine.model.backbones import TORCHVISION
from sfda_engine.model.layers import Head
from sfda_engine.model.network import Architecture, Network
from sfda_engine.settings import validated

RESEARCH_RESIZE = {"resize": "squash", "interpolation": "bilinear", "crop": 0.875}
"""How domain adaptation's papers prepare photos."""


@dataclass(frozen=True)
class Imported:
    """A network, with its class names if it came with any, and where it came from in words."""

    network: Network
    preprocessing: Preprocessing
    description: str
    classes: list[str] | None = None


def settled_preprocessing(usual: Mapping[str, Any], chosen: Mapping[str, Any]) -> Preprocessing:
    fields = {**usual, **chosen}
    if fields.get("channels") == 1:
        for name in {"mean", "std"} - set(chosen):
            fields[name] = [round(sum(fields[name]) / len(fields[name]), 3)]
    # Small images are mostly digits and letters, which a mirror changes.
    return validated(Preprocessing, {"flip": fields["image_size"] > 64, **fields})


def build_network(
    name: str,
    arguments: dict[str, Any],
    head: Head,
    class_count: int,
    preprocessing: Preprocessing,
    pretrained: bool = False,
) -> Network:
    arguments = {**arguments, **backbones.size_arguments(name, preprocessing.image_size)}
    backbone = backbones.build_backbone(name, arguments, pretrained)
    width = backbones.feature_width(backbone, preprocessing)
    architecture = Architecture(backbone=name, arguments=arguments, width=width, head=head)
    return Network(backbone, architecture, class_count)


def family(name: str) -> str:
    return name.removeprefix(TORCHVISION).partition(".")[0]

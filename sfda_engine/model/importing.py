"""Turning what a user brings (a backbone's name, a checkpoint, an `nn.Module`) into a model."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from sfda_engine.errors import InputError, some
from sfda_engine.model import backbones
from sfda_engine.model.assembly import (
    RESEARCH_RESIZE,
    Imported,
    build_network,
    family,
    settled_preprocessing,
)
from sfda_engine.model.checkpoints import Checkpoint, read_checkpoint
from sfda_engine.model.digit_nets import DIGIT_NETS
from sfda_engine.model.layers import Head
from sfda_engine.model.own_modules import from_module
from sfda_engine.model.state_dicts import THREE_FILES, from_state_dict, from_three_files
from sfda_engine.model.storage import is_our_model, load_model, model_file


def new_network(backbone: str, class_count: int, chosen: Mapping[str, Any]) -> Imported:
    """A backbone with its published weights, if it has any, and an untrained head.

    `chosen` holds the fields of `Preprocessing` that the user set.
    """
    name = backbones.resolve_name(backbone)
    small = name in DIGIT_NETS
    recipe = {} if small else RESEARCH_RESIZE
    preprocessing = settled_preprocessing({**backbones.usual_preprocessing(name), **recipe}, chosen)
    network = build_network(name, {}, Head.bottleneck(small), class_count, preprocessing, not small)
    return Imported(
        network, preprocessing, f"{name}, {'random' if small else 'pretrained'} weights"
    )


def import_network(
    checkpoint: str | nn.Module, backbone: str | None, chosen: Mapping[str, Any]
) -> Imported:
    if isinstance(checkpoint, nn.Module):
        return from_module(checkpoint, backbone, chosen)
    path = Path(checkpoint).expanduser()
    if (path / THREE_FILES[0]).exists():
        return from_three_files(path, backbone or "resnet50", chosen)
    if path.is_dir() and not model_file(path).exists():
        raise InputError(f"{path} holds neither a finished run nor {some(THREE_FILES)}.")
    if is_our_model(model_file(path)):
        return _from_our_file(path, backbone, chosen)
    if path.exists():
        return from_state_dict(read_checkpoint(model_file(path)), str(path), backbone, chosen)
    return _from_hub(checkpoint, chosen)


def _from_our_file(path: Path, backbone: str | None, chosen: Mapping[str, Any]) -> Imported:
    model = load_model(path)
    if len(model.networks) > 1:
        raise InputError(f"{path} is an ensemble. Give --checkpoint once for each of its members.")
    network = model.networks[0]
    name = network.architecture.backbone
    if backbone and family(backbone) != family(name):
        raise InputError(f"{path} is a {name}, not a {backbone}. Leave out --backbone.")
    preprocessing = settled_preprocessing(model.preprocessing.model_dump(), chosen)
    if backbones.feature_width(network.backbone, preprocessing) != network.architecture.width:
        raise InputError(f"{path} takes images of {model.preprocessing.image_size} px only.")
    return Imported(network, preprocessing, f"{name} from {path}", model.classes)


def _from_hub(given: str, chosen: Mapping[str, Any]) -> Imported:
    import timm
    from timm.data import ImageNetInfo, infer_imagenet_subset

    if given.startswith(("hf-hub:", "hf_hub:")):
        name = given
    elif timm.is_model(given) and not re.search(r"\.(pt|pth|ckpt|bin|safetensors)$", given):
        name = backbones.resolve_name(given)
    else:
        raise InputError(f"there is no file {given}, and timm has no model of that name.")
    model: Any = backbones.whole_model(name, {}, pretrained=True)
    config = model.pretrained_cfg
    arguments = timm.models.load_model_config_from_hf(name[7:])[2] if ":" in name else {}
    imported = from_state_dict(
        Checkpoint(model.state_dict()),
        name,
        config["architecture"],
        chosen,
        backbones.timm_preprocessing(config),
        arguments,
    )
    subset = infer_imagenet_subset(model)
    classes = config.get("label_names") or (subset and ImageNetInfo(subset).label_names())
    return Imported(imported.network, imported.preprocessing, name, classes or None)

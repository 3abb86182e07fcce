"""timm's models: published ones, its training script's checkpoints, and its hub folders."""

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from sfda_engine.data.class_lists import names_in
from sfda_engine.errors import InputError
from sfda_engine.model import backbones
from sfda_engine.model.assembly import Imported, ModelOptions
from sfda_engine.model.formats.checkpoints import (
    CONFIG,
    FOLDER_WEIGHTS,
    Checkpoint,
    read_checkpoint,
    saved_preprocessing,
)
from sfda_engine.model.formats.state_dicts import Blueprint, from_state_dict

_SCRIPT_ARGUMENTS = {"gp": "global_pool", "in_chans": "in_chans", "bn_eps": "bn_eps"}
"""The options of its train.py that change a model's outputs, and their names in `create_model`."""


def blueprint(name: str, saved: Mapping[str, Any]) -> Blueprint:
    arguments = {ours: saved[key] for key, ours in _SCRIPT_ARGUMENTS.items() if saved.get(key)}
    arguments |= saved.get("model_kwargs") or {}
    usual = backbones.usual_preprocessing(name) | saved_preprocessing({**saved, **arguments})
    return Blueprint(name, usual, arguments)


def saved_by_its_script(saved: Mapping[str, Any], name: str) -> bool:
    import timm

    named = isinstance(saved.get("model"), str) or {"gp", "model_kwargs"} & saved.keys()
    return bool(named) and timm.is_model(name.rpartition("/")[2])


def script_blueprint(name: str, saved: Mapping[str, Any]) -> Blueprint:
    """There a bare name means timm's own default weights, and so their preprocessing."""
    return blueprint(backbones.resolve_name(backbones.TIMM + name.rpartition("/")[2]), saved)


def describes(config: Any) -> bool:
    return isinstance(config, dict) and isinstance(config.get("architecture"), str)


def read_folder(path: Path, config: dict[str, Any], origin: str, options: ModelOptions) -> Imported:
    """`path` is the folder, or its weights. Older configs have `pretrained_cfg`'s keys on top."""
    weights = next((path / name for name in FOLDER_WEIGHTS if (path / name).is_file()), path)
    if weights.is_dir():
        raise InputError(f"{path} has a {CONFIG}, but no {' or '.join(FOLDER_WEIGHTS)}.")
    name = backbones.resolve_name(backbones.TIMM + config["architecture"])
    if options.backbone and backbones.family(options.backbone) != backbones.family(name):
        raise InputError(f"{origin} is a {name}, not a {options.backbone}. Leave out --backbone.")
    served = backbones.timm_config(name) | config.get("pretrained_cfg", config)
    arguments = {"global_pool": config["global_pool"]} if config.get("global_pool") else {}
    arguments |= config.get("model_args") or {}
    usual = backbones.timm_preprocessing(served) | saved_preprocessing(arguments)
    checkpoint = read_checkpoint(weights, options.weights)
    imported = from_state_dict(checkpoint, [Blueprint(name, usual, arguments)], origin, options)
    imported.network.came_with({CONFIG: json.dumps(config, indent=2)})
    names = config.get("label_names") or config.get("id2label") or served.get("label_names")
    # timm copies a backbone's ImageNet settings into the config of a model fine-tuned from it.
    published = origin.removeprefix("hf-hub:").startswith("timm/")
    classes = names_in(names) or (_imagenet_names(imported) if published else None)
    return replace(imported, classes=classes)


def read_published(given: str, options: ModelOptions) -> Imported:
    import timm

    if not timm.is_model(given):
        raise InputError(f"there is no file {given}, and timm has no model of that name.")
    options.allow_only("a published model", "backbone")
    name = backbones.resolve_name(given)
    weights = Checkpoint(backbones.whole_model(name, {}, pretrained=True).state_dict())
    imported = from_state_dict(weights, [blueprint(name, {})], "timm", options)
    return replace(imported, classes=_imagenet_names(imported))


def _imagenet_names(imported: Imported) -> list[str] | None:
    from timm.data import ImageNetInfo, infer_imagenet_subset

    subset = infer_imagenet_subset({"num_classes": imported.network.class_count})
    return ImageNetInfo(subset).label_names() if subset else None

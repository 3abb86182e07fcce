"""torchvision's models, and the checkpoints of its reference training script."""

from collections.abc import Mapping
from typing import Any

from sfda_engine.model import backbones
from sfda_engine.model.formats.checkpoints import saved_preprocessing
from sfda_engine.model.formats.state_dicts import Blueprint


def saved_by_its_script(saved: Mapping[str, Any], name: str) -> bool:
    return "val_crop_size" in saved and name in backbones.torchvision_names()


def blueprint(name: str, saved: Mapping[str, Any]) -> Blueprint:
    name = backbones.resolve_name(backbones.TORCHVISION + backbones.family(name))
    return Blueprint(name, backbones.usual_preprocessing(name) | saved_preprocessing(saved))

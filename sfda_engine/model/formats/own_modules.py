"""An `nn.Module` that a user passes in Python. It is copied, and never changed."""

import contextlib
from dataclasses import replace

import torch
from torch import nn

from sfda_engine.errors import InputError
from sfda_engine.model import backbones
from sfda_engine.model.assembly import Imported, ModelOptions, settled_preprocessing
from sfda_engine.model.backbones import CUSTOM
from sfda_engine.model.formats import transformers_models
from sfda_engine.model.formats.checkpoints import Checkpoint
from sfda_engine.model.formats.state_dicts import Blueprint, from_state_dict
from sfda_engine.model.formats.whole_modules import taken_apart


@torch.no_grad()
def read(given: nn.Module, options: ModelOptions) -> Imported:
    module, origin = backbones.copy_of(given), f"the {type(given).__name__}"
    if transformers_models.is_its_module(module):
        return transformers_models.read_module(module, origin, options)
    options.allow_only("an nn.Module", "backbone")
    config = getattr(module, "pretrained_cfg", None)
    usual = (
        backbones.timm_preprocessing(config) if config else backbones.usual_preprocessing(CUSTOM)
    )
    if size := getattr(getattr(module, "patch_embed", None), "img_size", None):
        usual["image_size"] = size
    first = backbones.first_convolution(module)
    usual["channels"] = module.get_submodule(first).in_channels if first else 3
    preprocessing = settled_preprocessing(usual, options.images)
    checkpoint = Checkpoint(module.cpu().state_dict())
    network = taken_apart(module, CUSTOM, {}, preprocessing, origin).eval()

    # A network that a library can build again makes a model file that opens anywhere.
    if name := options.backbone or (config and config.get("architecture")):
        probe = backbones.probe(preprocessing)
        with contextlib.suppress(*[InputError] * (not options.backbone)):
            blueprints = [Blueprint(each, usual) for each in backbones.meanings(name)]
            named = from_state_dict(checkpoint, blueprints, origin, replace(options, backbone=None))
            if named.network.eval()(probe).allclose(network(probe), atol=1e-4):
                return named
            raise InputError(
                f"{origin} computes other outputs than a {name}. Leave out --backbone."
            )
    return Imported(network, preprocessing, origin)

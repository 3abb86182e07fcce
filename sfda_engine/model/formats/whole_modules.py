"""Taking apart a model that is already built and loaded."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from sfda_engine.errors import InputError
from sfda_engine.hooks.preprocessing import Preprocessing
from sfda_engine.model import backbones
from sfda_engine.model.assembly import Parts, assembled
from sfda_engine.model.final_layers import cut_off, find_final_layers
from sfda_engine.model.network import Architecture, Network


@torch.no_grad()
def taken_apart(
    module: nn.Module,
    name: str,
    arguments: Mapping[str, Any],
    preprocessing: Preprocessing,
    origin: str,
) -> Network:
    """`module` becomes the network's backbone. `name` and `arguments` build it again."""
    tensors = module.cpu().state_dict()
    probe = backbones.probe(preprocessing)
    with backbones.taking(preprocessing):
        cut = find_final_layers(module.float(), probe)
    width = backbones.feature_width(cut_off(module, cut), preprocessing)
    if (
        not cut
        and (outputs := module(probe)).min() >= 0
        and (outputs.sum(1) - 1).abs().max() < 1e-3
    ):
        raise InputError(f"{origin} returns probabilities, not logits. Remove its softmax.")
    keys = {key: f"backbone.{key}" for key in tensors if key.rpartition(".")[0] not in cut}
    architecture = Architecture(backbone=name, arguments=dict(arguments), width=width, cut=cut)
    parts = Parts(keys, [f"{path}.weight" for path in cut])
    return assembled(module, architecture, tensors, parts, origin)

"""Taking a user's `nn.Module` apart at its last linear layer."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from sfda_engine.errors import InputError
from sfda_engine.model import backbones
from sfda_engine.model.assembly import Imported, settled_preprocessing
from sfda_engine.model.backbones import CUSTOM
from sfda_engine.model.checkpoints import Checkpoint
from sfda_engine.model.layers import Head, Layer
from sfda_engine.model.network import Architecture, Network, Origin
from sfda_engine.model.state_dicts import (
    from_state_dict,
    load_strictly,
    our_key,
)


@torch.no_grad()
def from_module(given: nn.Module, backbone: str | None, chosen: Mapping[str, Any]) -> Imported:
    module = backbones.copy_of(given).cpu().float().eval()
    origin = f"the {type(module).__name__}"
    config = getattr(module, "pretrained_cfg", None)
    usual = (
        backbones.timm_preprocessing(config) if config else backbones.usual_preprocessing(CUSTOM)
    )
    first = next((layer for layer in module.modules() if isinstance(layer, nn.Conv2d)), None)
    usual["channels"] = first.in_channels if first else 3
    preprocessing = settled_preprocessing(usual, chosen)
    backbones.feature_width(module, preprocessing)
    probe = torch.randn(2, *preprocessing.input_shape, generator=torch.Generator().manual_seed(0))
    path, logits = _final_linear(module, probe)
    tensors = module.state_dict()

    # A network that a library can build again makes a model file that opens anywhere.
    if name := backbone or (config and config.get("architecture")):
        try:
            named = from_state_dict(Checkpoint(tensors), origin, name, chosen, usual)
            if named.network.eval()(probe).allclose(logits, atol=1e-4):
                return named
        except InputError:
            if backbone:
                raise

    linear: Any = module.get_submodule(path)
    if "weight" not in linear.state_dict():
        raise InputError(
            f"{origin} computes the weight of its final layer, {path}, as weight norm and pruning "
            "do. Make it a plain nn.Linear first, as `torch.nn.utils.remove_weight_norm` does."
        )
    module.set_submodule(path, nn.Identity())
    head = Head(classifier=(Layer(kind="linear", bias=linear.bias is not None),))
    architecture = Architecture(
        backbone=CUSTOM, arguments={"classifier": path}, width=linear.in_features, head=head
    )
    network = Network(module, architecture, linear.out_features)
    keys = {key: our_key(key, path) for key in tensors}
    load_strictly(network, {keys[k]: v for k, v in tensors.items()}, Origin(keys=keys), origin)
    return Imported(network, preprocessing, origin)


def _final_linear(module: nn.Module, probe: Tensor) -> tuple[str, Tensor]:
    """The path of the linear layer whose output the module returns, and that output."""
    calls: list[tuple[str, Tensor]] = []
    handles = [
        layer.register_forward_hook(lambda _, __, out, path=path: calls.append((path, out.clone())))
        for path, layer in module.named_modules()
        if isinstance(layer, nn.Linear)
    ]
    logits = module(probe)
    for handle in handles:
        handle.remove()
    for path, output in reversed(calls):
        if path and isinstance(logits, Tensor) and logits.ndim == 2 and logits.equal(output):
            return path, logits
    raise InputError(
        f"the {type(module).__name__} must return the output of a final nn.Linear, as logits of "
        "shape (batch, classes). Remove any softmax after it."
    )

"""Backbones by name: timm's, torchvision's and the digit nets.

timm and torchvision take seconds to import, so each is imported only where it is needed.
"""

import copy
from typing import Any

import torch
from torch import nn

from sfda_engine.data.preprocessing import Preprocessing
from sfda_engine.errors import InputError, unknown
from sfda_engine.model.digit_nets import DIGIT_NETS

CUSTOM = "custom"
"""Stands for an `nn.Module` that only its owner's code can build."""
TORCHVISION = "torchvision:"

_IMAGENET = {
    "image_size": 224,
    "crop": 0.875,
    "resize": "shorter",
    "mean": (0.485, 0.456, 0.406),
    "std": (0.229, 0.224, 0.225),
}


def resolve_name(name: str) -> str:
    """The full name of a backbone, with the tag of its weights."""
    if name in DIGIT_NETS:
        return name
    import timm
    import torchvision

    bare, _, tag = name.removeprefix(TORCHVISION).partition(".")
    in_torchvision = torchvision.models.list_models(torchvision.models)
    if name.startswith(TORCHVISION) or not timm.is_model(bare):
        if bare in in_torchvision:
            return TORCHVISION + bare
        raise unknown("backbone", bare, {*DIGIT_NETS, *timm.list_models(), *in_torchvision})
    tagged = timm.list_pretrained(f"{bare}.*")
    if tag and name not in tagged:
        raise unknown("backbone", name, tagged)
    # The papers' rates suit torchvision's ResNet weights; timm's newer ones are far larger.
    if not tag and bare.startswith("resnet") and f"{bare}.tv_in1k" in tagged:
        return f"{bare}.tv_in1k"
    config = timm.models.get_pretrained_cfg(name)
    return f"{bare}.{config.tag}" if config and config.tag else bare


def is_timm(name: str) -> bool:
    return name not in DIGIT_NETS and name != CUSTOM and not name.startswith(TORCHVISION)


def build_backbone(name: str, arguments: dict[str, Any], pretrained: bool = False) -> nn.Module:
    """The network up to, and not including, its last linear layer."""
    if name in DIGIT_NETS:
        return nn.Sequential(*DIGIT_NETS[name].stages(), nn.Flatten())
    if is_timm(name):
        return whole_model(name, {**arguments, "num_classes": 0}, pretrained)
    model = whole_model(name, arguments, pretrained)
    model.set_submodule(last_linear(model), nn.Identity())
    return model


def whole_model(name: str, arguments: dict[str, Any], pretrained: bool) -> nn.Module:
    import timm
    import torchvision

    try:
        if is_timm(name):
            return timm.create_model(name, pretrained=pretrained, **arguments)
        weights = next(iter(_torchvision_weights(name))) if pretrained else None
        return torchvision.models.get_model(name.removeprefix(TORCHVISION), weights=weights)
    except Exception as error:  # The hub's client raises many kinds.
        cause = str(error).strip().partition("\n")[0]
        if not pretrained:
            raise InputError(f"cannot build {name}: {cause}") from error
        raise InputError(
            f"cannot get the weights of {name}: {cause}\nCheck the network, or give your own "
            "with --checkpoint. The backbone `lenet` needs no download."
        ) from error


def copy_of(module: nn.Module) -> nn.Module:
    """Pruning and the older `weight_norm` leave computed tensors, which `deepcopy` refuses."""
    held = (value for layer in module.modules() for value in vars(layer).values())
    computed = (value for value in held if isinstance(value, torch.Tensor) and not value.is_leaf)
    return copy.deepcopy(module, {id(value): value.detach().clone() for value in computed})


def last_linear(model: nn.Module) -> str:
    linear = [path for path, module in model.named_modules() if isinstance(module, nn.Linear)]
    if not linear:
        raise InputError(f"{type(model).__name__} has no linear layer to classify with.")
    return linear[-1]


def classifier_path(name: str) -> str:
    """Where the whole model of this name keeps its classifier."""
    if name in DIGIT_NETS:
        raise InputError(f"{name} is no timm or torchvision model, so it has no such state dict.")
    if not is_timm(name):
        with torch.device("meta"):
            return last_linear(whole_model(name, {}, pretrained=False))
    path = _timm_config(name).get("classifier")
    if not isinstance(path, str):
        raise InputError(f"{name} does not end in a single linear classifier.")
    return path


def size_arguments(name: str, image_size: int) -> dict[str, Any]:
    """Transformers build their position embeddings for one size."""
    fixed = is_timm(name) and _timm_config(name).get("fixed_input_size")
    return {"img_size": image_size} if fixed else {}


def usual_preprocessing(name: str) -> dict[str, Any]:
    """The fields of `Preprocessing` that this backbone is usually served with."""
    if net := DIGIT_NETS.get(name):
        return {"image_size": net.image_size, "channels": net.channels, "mean": [0.5], "std": [0.5]}
    if name == CUSTOM:
        return dict(_IMAGENET)
    if is_timm(name):
        return timm_preprocessing(_timm_config(name))
    transform = next(iter(_torchvision_weights(name))).transforms()
    return {
        "image_size": transform.crop_size[0],
        "crop": transform.crop_size[0] / transform.resize_size[0],
        "resize": "shorter",
        "interpolation": transform.interpolation.value,
        "mean": transform.mean,
        "std": transform.std,
    }


def timm_preprocessing(config: dict[str, Any]) -> dict[str, Any]:
    """The fields of `Preprocessing` in a timm `pretrained_cfg`."""
    return {
        "image_size": config["input_size"][-1],
        "crop": min(1.0, config.get("crop_pct") or 0.875),
        "resize": "squash" if config.get("crop_mode") == "squash" else "shorter",
        "interpolation": config.get("interpolation") or "bicubic",
        "mean": config["mean"],
        "std": config["std"],
    }


@torch.no_grad()
def feature_width(backbone: nn.Module, preprocessing: Preprocessing) -> int:
    """Found by running it, which also shows that it takes images of this size."""
    try:
        features = backbone.eval()(torch.zeros(1, *preprocessing.input_shape))
    except (RuntimeError, AssertionError, ValueError) as error:
        raise InputError(
            f"the model cannot take images of shape {preprocessing.input_shape}: {error}\n"
            "Give --image-size the size that it was built for."
        ) from error
    if not isinstance(features, torch.Tensor) or features.ndim != 2:
        raise InputError("the module must return one tensor, with a row for each image. Wrap it.")
    return features.shape[1]


def backbone_stages(backbone: nn.Module) -> list[list[nn.Parameter]]:
    """Its parameters, a list for each stage from input to output."""
    if hasattr(backbone, "group_matcher"):
        from timm.models import group_parameters

        matcher = backbone.group_matcher(coarse=True)  # type: ignore[operator]
        stages = list(group_parameters(backbone, matcher, return_values=True).values())
    else:
        stages = _children_as_stages(backbone, sum(p.numel() for p in backbone.parameters()))
    merged: list[list[nn.Parameter]] = []
    for stage in filter(None, stages):
        if merged and all(parameter.ndim < 2 for parameter in stage):  # A lone norm layer.
            merged[-1] += stage
        else:
            merged.append(list(stage))
    return merged


def _children_as_stages(module: nn.Module, total: int) -> list[list[nn.Parameter]]:
    stages = [list(module.parameters(recurse=False))]
    for child in module.children():
        parameters = list(child.parameters())
        holds_most = sum(parameter.numel() for parameter in parameters) > 0.85 * total
        stages += _children_as_stages(child, total) if holds_most else [parameters]
    return stages


def _timm_config(name: str) -> dict[str, Any]:
    from timm.models import PretrainedCfg, get_pretrained_cfg

    return (get_pretrained_cfg(name) or PretrainedCfg()).to_dict()


def _torchvision_weights(name: str) -> Any:
    from torchvision.models import get_model_weights

    return get_model_weights(name.removeprefix(TORCHVISION))

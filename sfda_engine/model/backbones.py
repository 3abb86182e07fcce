"""Backbones by name: timm's, torchvision's, Transformers' and the digit nets.

Those libraries take seconds to import, so each is imported only where it is needed.
"""

import copy
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

from sfda_engine.errors import InputError, first_line, some, unknown
from sfda_engine.hooks.preprocessing import Preprocessing, crop_share
from sfda_engine.model.digit_nets import DIGIT_NETS

CUSTOM = "custom"
"""Stands for an `nn.Module` that only its owner's code can build."""
TIMM, TORCHVISION, TRANSFORMERS = "timm:", "torchvision:", "transformers:"

_RESCALING = ("inception_v3", "googlenet")
"""torchvision's weights for these set `transform_input`, which no state dict records."""
_LOADING_ARGUMENTS = ("pretrained", "weights", "checkpoint_path", "cache_dir")
"""These make a library open other files, which a checkpoint's saved arguments must not do."""
_IMAGENET = {
    "image_size": 224,
    "crop": 0.875,
    "resize": "shorter",
    "mean": (0.485, 0.456, 0.406),
    "std": (0.229, 0.224, 0.225),
}


def family(name: str) -> str:
    return name.rpartition(":")[2].partition(".")[0]


def torchvision_names() -> list[str]:
    import torchvision

    return torchvision.models.list_models(torchvision.models)


def resolve_name(given: str) -> str:
    """The full name of a backbone, with the tag of its weights."""
    if given in DIGIT_NETS:
        return given
    import timm

    name, bare = given.removeprefix(TIMM), family(given)
    if given.startswith(TORCHVISION) or given in _RESCALING or not timm.is_model(bare):
        if bare in torchvision_names() and name == given:
            return TORCHVISION + bare
        raise unknown("backbone", bare, {*DIGIT_NETS, *timm.list_models(), *torchvision_names()})
    tagged = timm.list_pretrained(f"{bare}.*")
    if name != bare and name not in tagged:
        raise unknown("backbone", name, tagged)
    # The papers' rates suit torchvision's ResNet weights; timm's newer ones are far larger.
    if given == bare and bare.startswith("resnet") and f"{bare}.tv_in1k" in tagged:
        return f"{bare}.tv_in1k"
    config = timm.models.get_pretrained_cfg(name)
    return f"{bare}.{config.tag}" if config and config.tag else bare


def meanings(given: str) -> list[str]:
    """Each library model that a state dict of this name may come from, the likeliest first."""
    name = resolve_name(given)
    if name in DIGIT_NETS:
        raise InputError(f"{name} is no timm or torchvision model, so it has no such state dict.")
    both = is_timm(name) and not given.startswith(TIMM) and family(name) in torchvision_names()
    return [name, *[TORCHVISION + family(name)] * both]


def is_timm(name: str) -> bool:
    return name not in DIGIT_NETS and name != CUSTOM and ":" not in name


def build_backbone(name: str, arguments: dict[str, Any], pretrained: bool = False) -> nn.Module:
    """The network up to, and not including, its last linear layer, for a head of ours."""
    if name in DIGIT_NETS:
        return nn.Sequential(*DIGIT_NETS[name].stages(), nn.Flatten())
    if not name.startswith(TORCHVISION):
        return whole_model(name, {**arguments, "num_classes": 0}, pretrained)
    model = whole_model(name, arguments, pretrained)
    model.set_submodule(last_linear(model), nn.Identity())
    return model


def whole_model(name: str, arguments: dict[str, Any], pretrained: bool = False) -> nn.Module:
    if loading := [key for key in arguments if key.startswith(_LOADING_ARGUMENTS)]:
        raise InputError(f"cannot build {name} with {some(loading)}, which would load other files.")
    try:
        if name.startswith(TRANSFORMERS):
            return _transformers_model(arguments["config"])
        if name.startswith(TORCHVISION):
            return _torchvision_model(name, dict(arguments), pretrained)
        import timm

        return timm.create_model(name, pretrained=pretrained, **arguments)
    except InputError:
        raise
    except Exception as error:  # The hub's client raises many kinds.
        if not pretrained:
            raise InputError(f"cannot build {name}: {first_line(error)}") from error
        raise InputError(
            f"cannot get the weights of {name}: {first_line(error)}\nCheck the network, or give "
            "your own with --checkpoint. The backbone `lenet` needs no download."
        ) from error


def _torchvision_model(name: str, arguments: dict[str, Any], pretrained: bool) -> nn.Module:
    from torchvision.models import get_model

    channels = arguments.pop("in_chans", 3)
    model = get_model(family(name), **arguments)
    if pretrained:
        published = get_model(family(name), weights=next(iter(_torchvision_weights(name))))
        model.load_state_dict(published.state_dict(), strict=False)  # Less any auxiliary head.
    if channels != 3:  # torchvision has no such argument, so owners swap the first layer.
        first: Any = model.get_submodule(first_convolution(model))
        first.in_channels, first.weight = channels, nn.Parameter(first.weight.data[:, :1].clone())
    return model


def transformers_library() -> Any:
    if not find_spec("transformers"):
        raise InputError(
            "a Transformers model needs the `transformers` extra. In a clone: "
            "pip install '.[transformers]'"
        )
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers


def _transformers_model(saved: dict[str, Any]) -> nn.Module:
    transformers = transformers_library()
    config = transformers.CONFIG_MAPPING[saved["model_type"]].from_dict(copy.deepcopy(saved))
    return transformers.AutoModelForImageClassification.from_config(config).float()


def copy_of[M: nn.Module](module: M, shared: Iterable[object] = ()) -> M:
    """Pruning and the older `weight_norm` leave computed tensors, which `deepcopy` refuses."""
    held = (value for layer in module.modules() for value in vars(layer).values())
    computed = (value for value in held if isinstance(value, torch.Tensor) and not value.is_leaf)
    return copy.deepcopy(
        module, {id(x): x.detach().clone() for x in computed} | {id(x): x for x in shared}
    )


def last_linear(model: nn.Module) -> str:
    linear = [path for path, module in model.named_modules() if isinstance(module, nn.Linear)]
    if not linear:
        raise InputError(f"{type(model).__name__} has no linear layer to classify with.")
    return linear[-1]


def first_convolution(model: nn.Module) -> str:
    """Its path, or "" if there is none."""
    return next((path for path, x in model.named_modules() if isinstance(x, nn.Conv2d)), "")


def usual_arguments(name: str, preprocessing: Preprocessing) -> dict[str, Any]:
    """Vision transformers build their position embeddings for one size."""
    size = preprocessing.image_size
    if is_timm(name):
        fixed = timm_config(name).get("fixed_input_size")
        return {"img_size": size if isinstance(size, int) else list(size)} if fixed else {}
    if family(name) in _RESCALING:
        rescales = preprocessing.channels == 3
        return {"transform_input": rescales, "aux_logits": False, "init_weights": False}
    return {"image_size": size} if family(name).startswith("vit_") else {}


def usual_preprocessing(name: str) -> dict[str, Any]:
    """The fields of `Preprocessing` that this backbone is usually served with."""
    if net := DIGIT_NETS.get(name):
        return {"image_size": net.image_size, "channels": net.channels, "mean": [0.5], "std": [0.5]}
    if name == CUSTOM:
        return dict(_IMAGENET)
    if is_timm(name):
        return timm_preprocessing(timm_config(name))
    transform = next(iter(_torchvision_weights(name))).transforms()
    return {
        "image_size": transform.crop_size[0],
        "crop": crop_share(transform.crop_size[0], transform.resize_size[0]),
        "resize": "shorter",
        "interpolation": transform.interpolation.value,
        "mean": transform.mean,
        "std": transform.std,
    }


def timm_preprocessing(config: dict[str, Any]) -> dict[str, Any]:
    """The fields of `Preprocessing` in a timm `pretrained_cfg`."""
    return {
        "image_size": config["input_size"][-2:],
        "crop": min(1.0, config.get("crop_pct") or 0.875),
        "resize": "squash" if config.get("crop_mode") == "squash" else "shorter",
        "interpolation": config.get("interpolation") or "bicubic",
        "mean": config["mean"],
        "std": config["std"],
    }


def probe(preprocessing: Preprocessing) -> Tensor:
    """Two images of noise, always the same."""
    return torch.randn(2, *preprocessing.input_shape, generator=torch.Generator().manual_seed(0))


@contextmanager
def taking(preprocessing: Preprocessing) -> Iterator[None]:
    """Around a model's first pass, which shows whether it takes images of this size."""
    try:
        yield
    except (RuntimeError, AssertionError, ValueError) as error:
        raise InputError(
            f"the model cannot take images of shape {preprocessing.input_shape}: {error}\n"
            "Give --image-size the size that it was built for."
        ) from error


@torch.no_grad()
def feature_width(backbone: nn.Module, preprocessing: Preprocessing) -> int:
    with taking(preprocessing):
        features = backbone.eval()(torch.zeros(1, *preprocessing.input_shape))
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


def timm_config(name: str) -> dict[str, Any]:
    from timm.models import PretrainedCfg, get_pretrained_cfg

    return (get_pretrained_cfg(name) or PretrainedCfg()).to_dict()


def _torchvision_weights(name: str) -> Any:
    from torchvision.models import get_model_weights

    return get_model_weights(name.removeprefix(TORCHVISION))

"""Turning what a user brings (a backbone's name, a checkpoint, an `nn.Module`) into a model."""

import copy
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from sfda_engine.data.preprocessing import Preprocessing
from sfda_engine.errors import InputError, some
from sfda_engine.model import backbones
from sfda_engine.model.backbones import CUSTOM, TORCHVISION
from sfda_engine.model.checkpoints import Checkpoint, read_checkpoint
from sfda_engine.model.digit_nets import DIGIT_NETS
from sfda_engine.model.layers import Head, Layer
from sfda_engine.model.network import Architecture, Network, Origin
from sfda_engine.model.storage import is_our_model, load_model, model_file
from sfda_engine.settings import validated

_WRAPPERS = re.compile(r"(?:^|(?<=\.))(?:module\.|_orig_mod\.)+")
_THREE_FILES = ("source_F.pt", "source_B.pt", "source_C.pt")
_THREE_FILE_KEYS = {
    "source_F.pt/": "backbone.",
    "source_B.pt/bottleneck.": "neck.0.",
    "source_B.pt/bn.": "neck.1.",
    "source_C.pt/fc.weight_g": "classifier.0.parametrizations.weight.original0",
    "source_C.pt/fc.weight_v": "classifier.0.parametrizations.weight.original1",
    "source_C.pt/fc.": "classifier.0.",
}


@dataclass(frozen=True)
class Imported:
    """A network, with its class names if it came with any, and where it came from in words."""

    network: Network
    preprocessing: Preprocessing
    description: str
    classes: list[str] | None = None


def new_network(backbone: str, class_count: int, chosen: Mapping[str, Any]) -> Imported:
    """A backbone with its published weights, if it has any, and an untrained head.

    `chosen` holds the fields of `Preprocessing` that the user set.
    """
    name = backbones.resolve_name(backbone)
    small = name in DIGIT_NETS
    recipe = {} if small else {"resize": "squash", "interpolation": "bilinear", "crop": 0.875}
    preprocessing = _preprocessing({**backbones.usual_preprocessing(name), **recipe}, chosen)
    network = _build(name, {}, Head.bottleneck(small), class_count, preprocessing, not small)
    return Imported(
        network, preprocessing, f"{name}, {'random' if small else 'pretrained'} weights"
    )


def import_network(
    checkpoint: str | nn.Module, backbone: str | None, chosen: Mapping[str, Any]
) -> Imported:
    if isinstance(checkpoint, nn.Module):
        return _from_module(checkpoint, backbone, chosen)
    path = Path(checkpoint).expanduser()
    if (path / _THREE_FILES[0]).exists():
        return _from_three_files(path, backbone or "resnet50", chosen)
    if path.is_dir() and not model_file(path).exists():
        raise InputError(f"{path} holds neither a finished run nor {some(_THREE_FILES)}.")
    if is_our_model(model_file(path)):
        return _from_our_file(path, backbone, chosen)
    if path.exists():
        return _from_state_dict(read_checkpoint(model_file(path)), str(path), backbone, chosen)
    return _from_hub(checkpoint, chosen)


def _preprocessing(usual: Mapping[str, Any], chosen: Mapping[str, Any]) -> Preprocessing:
    fields = {**usual, **chosen}
    if fields.get("channels") == 1:
        for name in {"mean", "std"} - set(chosen):
            fields[name] = [round(sum(fields[name]) / len(fields[name]), 3)]
    # Small images are mostly digits and letters, which a mirror changes.
    return validated(Preprocessing, {"flip": fields["image_size"] > 64, **fields})


def _build(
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


def _from_our_file(path: Path, backbone: str | None, chosen: Mapping[str, Any]) -> Imported:
    model = load_model(path)
    if len(model.networks) > 1:
        raise InputError(f"{path} is an ensemble. Give --checkpoint once for each of its members.")
    network = model.networks[0]
    name = network.architecture.backbone
    if backbone and _family(backbone) != _family(name):
        raise InputError(f"{path} is a {name}, not a {backbone}. Leave out --backbone.")
    preprocessing = _preprocessing(model.preprocessing.model_dump(), chosen)
    if backbones.feature_width(network.backbone, preprocessing) != network.architecture.width:
        raise InputError(f"{path} takes images of {model.preprocessing.image_size} px only.")
    return Imported(network, preprocessing, f"{name} from {path}", model.classes)


def _family(name: str) -> str:
    return name.removeprefix(TORCHVISION).partition(".")[0]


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
    imported = _from_state_dict(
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


def _from_state_dict(
    checkpoint: Checkpoint,
    origin: str,
    backbone: str | None,
    chosen: Mapping[str, Any],
    served: Mapping[str, Any] | None = None,
    arguments: dict[str, Any] | None = None,
) -> Imported:
    saved = checkpoint.arguments
    named = [saved.get(key) for key in ("arch", "model", "model_name", "backbone")]
    backbone = backbone or next((name for name in named if isinstance(name, str)), None)
    if backbone is None:
        raise InputError(f"{origin} does not say what network it is. Add --backbone NAME.")
    # Some names, such as convnext_tiny, belong to both libraries, with different keys.
    names = [backbones.resolve_name(backbone)]
    if _in_torchvision(names[0]):
        names.append(TORCHVISION + _family(names[0]))
    counters = {k: int(v) for k, v in checkpoint.tensors.items() if k == "n_averaged"}
    tensors = {key: value for key, value in checkpoint.tensors.items() if key not in counters}
    errors = []
    for name in names:
        usual = {**backbones.usual_preprocessing(name), **(served or _saved_preprocessing(saved))}
        try:
            keys = _our_keys(list(tensors), backbones.classifier_path(name), origin, name)
            state = {keys[key]: value for key, value in tensors.items()}
            first = next((value for value in state.values() if value.ndim == 4), None)
            grey = backbones.is_timm(name) and first is not None and first.shape[1] == 1
            preprocessing = _preprocessing({**usual, "channels": 1 if grey else 3}, chosen)
            head = Head(classifier=(Layer(kind="linear", bias="classifier.0.bias" in state),))
            given = {**(arguments or {}), **({"in_chans": 1} if grey else {})}
            network = _build(name, given, head, len(state["classifier.0.weight"]), preprocessing)
            _load_strictly(network, state, Origin(keys=keys, counters=counters), origin)
        except InputError as error:
            errors.append(error)
            continue
        entry = f" (its entry {checkpoint.entry})" if checkpoint.entry else ""
        return Imported(network, preprocessing, f"{_family(name)} from {origin}{entry}")
    raise errors[0]


def _in_torchvision(name: str) -> bool:
    import torchvision

    return backbones.is_timm(name) and _family(name) in torchvision.models.list_models()


def _saved_preprocessing(saved: Mapping[str, Any]) -> dict[str, Any]:
    """What a training script's arguments say, under timm's and torchvision's option names."""
    options = {"img_size": "image_size", "val_crop_size": "image_size", "image_size": "image_size"}
    options |= {"crop_pct": "crop", "mean": "mean", "std": "std"}
    fields = {ours: saved[theirs] for theirs, ours in options.items() if saved.get(theirs)}
    if size := saved.get("input_size"):
        fields["image_size"] = size if isinstance(size, int) else size[-1]
    if saved.get("val_crop_size") and saved.get("val_resize_size"):
        fields["crop"] = saved["val_crop_size"] / saved["val_resize_size"]
    if saved.get("interpolation") in ("nearest", "bilinear", "bicubic"):
        fields["interpolation"] = saved["interpolation"]
    return fields


def _our_keys(keys: list[str], classifier: str, origin: str, name: str) -> dict[str, str]:
    """From a whole model's keys, under any wrappers and common prefix, to ours."""
    bare = {key: _WRAPPERS.sub("", key) for key in keys}
    weight = f"{classifier}.weight"
    ends = [key for key in bare.values() if key == weight or key.endswith(f".{weight}")]
    if not ends:
        raise InputError(
            f"{origin} has no {weight}, so it is not a {_family(name)} that ends in one linear "
            f"layer. Its last keys are {some(keys[-3:])}. Check --backbone, or pass the "
            "nn.Module to sfda_engine.adapt."
        )
    prefix = min(ends, key=len).removesuffix(weight)
    if strays := [key for key in keys if not bare[key].startswith(prefix)]:
        raise InputError(
            f"{origin} holds tensors outside the model under {prefix!r}: {some(strays)}. "
            "Save the model's own state dict."
        )
    return {key: _our_key(bare[key].removeprefix(prefix), classifier) for key in keys}


def _our_key(key: str, classifier: str) -> str:
    owner, _, tensor = key.rpartition(".")
    return f"classifier.0.{tensor}" if owner == classifier else f"backbone.{key}"


def _load_strictly(network: Network, state: dict[str, Tensor], layout: Origin, origin: str) -> None:
    expected = network.state_dict()
    shared = [key for key in expected if key in state]
    faults = {
        # Older files lack BatchNorm's counter, which no output depends on.
        "lacks": [k for k in expected if k not in state and not k.endswith("num_batches_tracked")],
        "has the extra tensors": [key for key in state if key not in expected],
        "has other shapes for": [key for key in shared if state[key].shape != expected[key].shape],
        "has non-finite values in": [key for key in shared if not state[key].isfinite().all()],
    }
    found = [
        f"{fault} {some((key.removeprefix('backbone.') for key in keys), 3)}"
        for fault, keys in faults.items()
        if keys
    ]
    if found:
        raise InputError(
            f"{origin} is not a whole {_family(network.architecture.backbone)}: it "
            f"{'; it '.join(found)}. Check --backbone and --image-size."
        )
    network.load_state_dict({**expected, **state})
    network.architecture = network.architecture.model_copy(update={"origin": layout})


def _from_three_files(folder: Path, backbone: str, chosen: Mapping[str, Any]) -> Imported:
    """Backbone, bottleneck and classifier, as many source-free research scripts save them."""
    keys, state = {}, {}
    for file in _THREE_FILES:
        if not (folder / file).exists():
            raise InputError(f"{folder} lacks {file}.")
        for key, value in read_checkpoint(folder / file).tensors.items():
            theirs = f"{file}/{_WRAPPERS.sub('', key)}"
            old = next((old for old in _THREE_FILE_KEYS if theirs.startswith(old)), "")
            ours = _THREE_FILE_KEYS.get(old, "") + theirs.removeprefix(old)
            keys[f"{file}/{key}"], state[ours] = ours, value
    if not {"neck.0.bias", "classifier.0.bias"} <= set(state):
        raise InputError(
            f"{folder} lacks bottleneck.bias in source_B.pt or fc.bias in source_C.pt."
        )
    name = backbones.resolve_name(backbone)
    recipe = {"resize": "squash", "interpolation": "bilinear", "crop": 0.875}
    preprocessing = _preprocessing({**backbones.usual_preprocessing(name), **recipe}, chosen)
    head = Head.bottleneck(width=len(state["neck.0.bias"]))
    network = _build(name, {}, head, len(state["classifier.0.bias"]), preprocessing)
    _load_strictly(network, state, Origin(keys=keys), str(folder))
    return Imported(network, preprocessing, f"{_family(name)} from {folder}")


@torch.no_grad()
def _from_module(given: nn.Module, backbone: str | None, chosen: Mapping[str, Any]) -> Imported:
    module = copy.deepcopy(given).cpu().float().eval()
    origin = f"the {type(module).__name__}"
    config = getattr(module, "pretrained_cfg", None)
    usual = (
        backbones.timm_preprocessing(config) if config else backbones.usual_preprocessing(CUSTOM)
    )
    first = next((layer for layer in module.modules() if isinstance(layer, nn.Conv2d)), None)
    usual["channels"] = first.in_channels if first else 3
    preprocessing = _preprocessing(usual, chosen)
    backbones.feature_width(module, preprocessing)
    probe = torch.randn(2, *preprocessing.input_shape, generator=torch.Generator().manual_seed(0))
    path, logits = _final_linear(module, probe)
    tensors = module.state_dict()

    # A network that a library can build again makes a model file that opens anywhere.
    if name := backbone or (config and config.get("architecture")):
        try:
            named = _from_state_dict(Checkpoint(tensors), origin, name, chosen, usual)
            if named.network.eval()(probe).allclose(logits, atol=1e-4):
                return named
        except InputError:
            if backbone:
                raise

    linear: Any = module.get_submodule(path)
    module.set_submodule(path, nn.Identity())
    head = Head(classifier=(Layer(kind="linear", bias=linear.bias is not None),))
    architecture = Architecture(
        backbone=CUSTOM, arguments={"classifier": path}, width=linear.in_features, head=head
    )
    network = Network(module, architecture, linear.out_features)
    keys = {key: _our_key(key, path) for key in tensors}
    _load_strictly(network, {keys[k]: v for k, v in tensors.items()}, Origin(keys=keys), origin)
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

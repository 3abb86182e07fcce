"""From other people's keys to ours, strictly."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from sfda_engine.errors import InputError, some
from sfda_engine.model import backbones
from sfda_engine.model.assembly import (
    RESEARCH_RESIZE,
    Imported,
    build_network,
    family,
    settled_preprocessing,
)
from sfda_engine.model.backbones import TORCHVISION
from sfda_engine.model.checkpoints import Checkpoint, read_checkpoint
from sfda_engine.model.layers import Head, Layer
from sfda_engine.model.network import Network, Origin

_WRAPPERS = re.compile(r"(?:^|(?<=\.))(?:module\.|_orig_mod\.)+")
THREE_FILES = ("source_F.pt", "source_B.pt", "source_C.pt")
_THREE_FILE_KEYS = {
    "source_F.pt/": "backbone.",
    "source_B.pt/bottleneck.": "neck.0.",
    "source_B.pt/bn.": "neck.1.",
    "source_C.pt/fc.weight_g": "classifier.0.parametrizations.weight.original0",
    "source_C.pt/fc.weight_v": "classifier.0.parametrizations.weight.original1",
    "source_C.pt/fc.": "classifier.0.",
}


def from_state_dict(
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
        names.append(TORCHVISION + family(names[0]))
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
            preprocessing = settled_preprocessing({**usual, "channels": 1 if grey else 3}, chosen)
            head = Head(classifier=(Layer(kind="linear", bias="classifier.0.bias" in state),))
            given = {**(arguments or {}), **({"in_chans": 1} if grey else {})}
            network = build_network(
                name, given, head, len(state["classifier.0.weight"]), preprocessing
            )
            load_strictly(network, state, Origin(keys=keys, counters=counters), origin)
        except InputError as error:
            errors.append(error)
            continue
        entry = f" (its entry {checkpoint.entry})" if checkpoint.entry else ""
        return Imported(network, preprocessing, f"{family(name)} from {origin}{entry}")
    raise errors[0]


def _in_torchvision(name: str) -> bool:
    import torchvision

    return backbones.is_timm(name) and family(name) in torchvision.models.list_models()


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
            f"{origin} has no {weight}, so it is not a {family(name)} that ends in one linear "
            f"layer. Its last keys are {some(keys[-3:])}. Check --backbone, or pass the "
            "nn.Module to sfda_engine.adapt."
        )
    prefix = min(ends, key=len).removesuffix(weight)
    if strays := [key for key in keys if not bare[key].startswith(prefix)]:
        raise InputError(
            f"{origin} holds tensors outside the model under {prefix!r}: {some(strays)}. "
            "Save the model's own state dict."
        )
    return {key: our_key(bare[key].removeprefix(prefix), classifier) for key in keys}


def our_key(key: str, classifier: str) -> str:
    owner, _, tensor = key.rpartition(".")
    return f"classifier.0.{tensor}" if owner == classifier else f"backbone.{key}"


def load_strictly(network: Network, state: dict[str, Tensor], layout: Origin, origin: str) -> None:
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
            f"{origin} is not a whole {family(network.architecture.backbone)}: it "
            f"{'; it '.join(found)}. Check --backbone and --image-size."
        )
    network.load_state_dict({**expected, **state})
    network.architecture = network.architecture.model_copy(update={"origin": layout})


def from_three_files(folder: Path, backbone: str, chosen: Mapping[str, Any]) -> Imported:
    """Backbone, bottleneck and classifier, as many source-free research scripts save them."""
    keys, state = {}, {}
    for file in THREE_FILES:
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
    preprocessing = settled_preprocessing(
        backbones.usual_preprocessing(name) | RESEARCH_RESIZE, chosen
    )
    head = Head.bottleneck(width=len(state["neck.0.bias"]))
    network = build_network(name, {}, head, len(state["classifier.0.bias"]), preprocessing)
    load_strictly(network, state, Origin(keys=keys), str(folder))
    return Imported(network, preprocessing, f"{family(name)} from {folder}")

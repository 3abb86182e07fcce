"""Backbone, bottleneck and classifier in three files, as SHOT's scripts save them."""

from pathlib import Path

from sfda_engine.errors import InputError
from sfda_engine.hooks.head import Head
from sfda_engine.model import backbones
from sfda_engine.model.assembly import (
    RESEARCH_RESIZE,
    Imported,
    ModelOptions,
    build_network,
    layout_of,
    load_strictly,
    settled_preprocessing,
)
from sfda_engine.model.formats.checkpoints import bare, read_checkpoint

FILES = ("source_F.pt", "source_B.pt", "source_C.pt")
_KEYS = {
    "source_F.pt/": "backbone.",
    "source_B.pt/bottleneck.": "neck.0.",
    "source_B.pt/bn.": "neck.1.",
    "source_C.pt/fc.weight_g": "classifier.0.parametrizations.weight.original0",
    "source_C.pt/fc.weight_v": "classifier.0.parametrizations.weight.original1",
    "source_C.pt/fc.": "classifier.0.",
}


def read(folder: Path, options: ModelOptions) -> Imported:
    options.allow_only("SHOT's three files", "backbone")
    keys, tensors = {}, {}
    for file in FILES:
        if not (folder / file).exists():
            raise InputError(f"{folder} lacks {file}.")
        for key, value in read_checkpoint(folder / file).tensors.items():
            theirs = f"{file}/{bare(key)}"
            old = next((old for old in _KEYS if theirs.startswith(old)), "")
            keys[f"{file}/{key}"] = _KEYS.get(old, "") + theirs.removeprefix(old)
            tensors[f"{file}/{key}"] = value
    state = {keys[key]: value for key, value in tensors.items()}
    if not {"neck.0.bias", "classifier.0.bias"} <= set(state):
        raise InputError(
            f"{folder} lacks bottleneck.bias in source_B.pt or fc.bias in source_C.pt."
        )
    name = backbones.resolve_name(options.backbone or "resnet50")
    usual = backbones.usual_preprocessing(name) | RESEARCH_RESIZE
    preprocessing = settled_preprocessing(usual, options.images)
    head = Head.bottleneck(width=len(state["neck.0.bias"]))
    network = build_network(name, head, len(state["classifier.0.bias"]), preprocessing)
    load_strictly(network, state, layout_of(tensors, keys), str(folder))
    return Imported(network, preprocessing, f"{backbones.family(name)} from {folder}")

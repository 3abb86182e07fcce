"""Finding the weights in other people's checkpoint files, without running any of their code."""

import argparse
import pathlib
import pickle
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from sfda_engine.data.class_lists import names_in
from sfda_engine.data.classes import natural_order
from sfda_engine.errors import InputError, some
from sfda_engine.hooks.preprocessing import crop_share

SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".tar", ".safetensors")
CONFIG, FOLDER_WEIGHTS = "config.json", ("model.safetensors", "pytorch_model.bin")
"""The files of a model's folder, in timm and in Transformers."""

_EMA_ENTRIES = ("state_dict_ema", "model_ema", "ema_state_dict", "ema_model", "ema")
_PLAIN_ENTRIES = (
    *("state_dict", "model_state_dict", "model_state", "model", "net", "network", "weights"),
    "module",
)
_LIGHTNING_PLAIN = "current_model_state"
"""With Lightning's weight averaging, `state_dict` is the average and this is the model."""
_ARGUMENT_ENTRIES = ("args", "hyper_parameters", "hparams", "config", "cfg", "opt")
_CLASS_ENTRIES = (
    *("class_to_idx", "idx_to_class", "id2label", "label2id", "class_names", "classes"),
    "label_names",
)
_WRAPPERS = re.compile(r"(?:^|(?<=\.))(?:module\.|_orig_mod\.)+")
_EMA_KEY = re.compile(r"(?:^|[._])ema(?:_\w+)?\.")
_BYSTANDER = re.compile(
    r"(?:[a-z\d]+_)*(?:loss(?:es)?|criteri(?:on|a)|metrics?|acc(?:uracy)?|f1|auc|auroc|precision"
    r"|recall|conf(?:usion)?_?mat(?:rix)?|(?:class|pos)_weights?)(?:_\w+)?(?:\.|$)"
    r"|(?:.*\.)?n_averaged$",
    re.IGNORECASE,
)
"""The keys of a loss, a metric or an average's counter, none of which changes an output."""


def bare(key: str) -> str:
    """Without what DataParallel and torch.compile put in."""
    return _WRAPPERS.sub("", key)


@dataclass(frozen=True)
class Checkpoint:
    """A state dict, where in its file it was found, and the arguments saved beside it.

    Attributes:
        twins: If it holds both EMA and plain weights, from each key of those not taken to the
            other's. The adapted weights leave under both, so either may be served.
    """

    tensors: dict[str, Tensor]
    entry: str = ""
    arguments: dict[str, Any] = field(default_factory=dict)
    twins: dict[str, str] = field(default_factory=dict)

    @property
    def bystanders(self) -> list[str]:
        return [key for key in self.tensors if _BYSTANDER.match(bare(key))]

    @property
    def model_keys(self) -> list[str]:
        others = {*self.bystanders, *self.twins}
        return [key for key in self.tensors if key not in others]

    def classes(self, count: int) -> list[str] | None:
        saved = (names_in(self.arguments.get(entry)) for entry in _CLASS_ENTRIES)
        return next((names for names in saved if names and len(names) == count), None)


def read_checkpoint(path: Path, weights: str | None = None) -> Checkpoint:
    """`weights` is `ema` or `plain`. EMA weights are the default: their trainers serve those."""
    content = _read(path)
    arguments: dict[str, Any] = {}
    if isinstance(content, Mapping):
        for name in _ARGUMENT_ENTRIES:
            saved = getattr(content.get(name), "__dict__", None) or content.get(name)
            arguments.update(saved if isinstance(saved, Mapping) else {})
        arguments |= {k: v for k, v in content.items() if isinstance(v, str) or k in _CLASS_ENTRIES}
    entries, averaged = [], False
    order = (_LIGHTNING_PLAIN,) if weights == "plain" else _EMA_ENTRIES
    while not _is_state_dict(content):
        if not isinstance(content, Mapping):
            raise InputError(f"{path} holds a {type(content).__name__}, not a state dict.")
        named = [name for name in order + _PLAIN_ENTRIES if isinstance(content.get(name), Mapping)]
        found = named[:1] or [key for key, value in content.items() if _is_state_dict(value)]
        if len(found) != 1:
            raise InputError(
                f"cannot tell which entry of {path} holds the weights: it has {some(content, 10)}. "
                "Save them alone, with torch.save(model.state_dict(), path)."
            )
        entries.append(str(found[0]))
        averaged |= found[0] in _EMA_ENTRIES
        averaged |= _LIGHTNING_PLAIN in content and found[0] != _LIGHTNING_PLAIN
        content = content[found[0]]
    twins = _ema_twins(Checkpoint(content))
    if twins:
        averaged = weights != "plain"
        twins = twins if averaged else {ema: plain for plain, ema in twins.items()}
        entries.append("ema" if averaged else "plain")
    if weights and averaged != (weights == "ema"):
        raise InputError(f"--weights {weights}: {path} holds no such weights.")
    return Checkpoint(content, ".".join(entries), arguments, twins)


def _ema_twins(checkpoint: Checkpoint) -> dict[str, str]:
    """From plain keys to EMA ones, if one state dict holds the model twice."""
    keys = sorted(checkpoint.model_keys, key=lambda key: natural_order(bare(key)))
    plain, ema = ([key for key in keys if bool(_EMA_KEY.search(key)) == x] for x in (False, True))
    shapes = ([checkpoint.tensors[key].shape for key in each] for each in (plain, ema))
    return dict(zip(plain, ema, strict=True)) if next(shapes) == next(shapes) else {}


def saved_preprocessing(saved: Mapping[str, Any]) -> dict[str, Any]:
    """What a training script's arguments say, under timm's and torchvision's option names."""
    options = {"img_size": "image_size", "val_crop_size": "image_size", "image_size": "image_size"}
    options |= {"crop_pct": "crop", "mean": "mean", "std": "std"}
    fields = {ours: saved[theirs] for theirs, ours in options.items() if saved.get(theirs)}
    if size := saved.get("input_size"):
        fields["image_size"] = size if isinstance(size, int) else size[-2:]
    if saved.get("val_crop_size") and saved.get("val_resize_size"):
        fields["crop"] = crop_share(saved["val_crop_size"], saved["val_resize_size"])
    if saved.get("interpolation") in ("nearest", "bilinear", "bicubic", "lanczos"):
        fields["interpolation"] = saved["interpolation"]
    return fields


def _is_state_dict(content: object) -> bool:
    return (
        isinstance(content, Mapping)
        and len(content) > 0
        and all(isinstance(k, str) and isinstance(v, Tensor) for k, v in content.items())
    )


class _SavedPath:
    """Stands in for a pickled path, which cannot be built on another operating system."""

    def __init__(self, *parts: str) -> None:
        self.parts = parts


def _harmless_types() -> list[Any]:
    """Plain data that training scripts save beside their weights."""
    scalar, array = np.float64(0).__reduce__()[0], np.zeros(0).__reduce__()[0]
    paths = [name for name in pathlib.__all__ if name.endswith("Path")]
    return [
        argparse.Namespace,
        np.dtype,
        np.ndarray,
        *{type(np.dtype(code)) for code in "?bhilqBHILQefdU"},
        *(
            (_SavedPath, f"{home}.{name}")
            for home in ("pathlib", "pathlib._local")
            for name in paths
        ),
        *((scalar, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")),
        *((array, f"numpy.{core}.multiarray._reconstruct") for core in ("core", "_core")),
    ]


def _read(path: Path) -> Any:
    try:
        if path.suffix.lower() == ".safetensors":
            return safetensors.torch.load_file(path)
        with torch.serialization.safe_globals(_harmless_types()):
            return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # A damaged archive raises many kinds.
        code = re.search(r"GLOBAL (\S+)", str(error))
        if code and isinstance(error, pickle.UnpicklingError):
            raise InputError(
                f"{path} holds a pickled {code[1]}, and loading that could run code. "
                "Save the weights alone, with torch.save(model.state_dict(), path)."
            ) from None
        raise InputError(
            f"cannot read {path}: it is damaged, or is not a state dict saved by torch.save or "
            f"safetensors ({type(error).__name__})."
        ) from None

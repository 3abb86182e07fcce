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

from sfda_engine.errors import InputError, some

# Averaged weights come first: they are what their trainers evaluate and serve.
_ENTRIES = (
    *("state_dict_ema", "model_ema", "ema_state_dict", "ema_model", "ema"),
    *("state_dict", "model_state_dict", "model_state", "model", "net", "network", "weights"),
    "module",
)
_ARGUMENT_ENTRIES = ("args", "hyper_parameters", "hparams", "config", "cfg", "opt")


@dataclass(frozen=True)
class Checkpoint:
    """A state dict, where in its file it was found, and the arguments saved beside it."""

    tensors: dict[str, Tensor]
    entry: str = ""
    arguments: dict[str, Any] = field(default_factory=dict)


def read_checkpoint(path: Path) -> Checkpoint:
    content = _read(path)
    arguments: dict[str, Any] = {}
    if isinstance(content, Mapping):
        for name in _ARGUMENT_ENTRIES:
            saved = getattr(content.get(name), "__dict__", None) or content.get(name)
            arguments.update(saved if isinstance(saved, Mapping) else {})
        arguments.update({key: value for key, value in content.items() if isinstance(value, str)})
    entries = []
    while not _is_state_dict(content):
        if not isinstance(content, Mapping):
            raise InputError(f"{path} holds a {type(content).__name__}, not a state dict.")
        named = [name for name in _ENTRIES if isinstance(content.get(name), Mapping)]
        found = named[:1] or [key for key, value in content.items() if _is_state_dict(value)]
        if len(found) != 1:
            raise InputError(
                f"cannot tell which entry of {path} holds the weights: it has {some(content, 10)}. "
                "Save them alone, with torch.save(model.state_dict(), path)."
            )
        entries.append(str(found[0]))
        content = content[found[0]]
    return Checkpoint(dict(content), ".".join(entries), arguments)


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

"""Our model file: safetensors, with everything else in its metadata."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from sfda_engine.data.feature_cache import checksum
from sfda_engine.errors import InputError
from sfda_engine.files import MODEL_FORMAT, is_model_file, parsing, write_atomically
from sfda_engine.hooks.preprocessing import Preprocessing
from sfda_engine.model.backbones import CUSTOM, build_backbone, copy_of, whole_model
from sfda_engine.model.final_layers import cut_off
from sfda_engine.model.network import Architecture, Model, Network, load_weights
from sfda_engine.model.origin import CARRIED

MODEL_FILE = "model.safetensors"
FORMAT_VERSION = 2
WORSE = "worse"
"""The verdict on a model that given labels showed to be worse than its source."""


@dataclass(frozen=True)
class Saved:
    """A model file's content. `states` holds each network's tensors, the carried ones too."""

    architectures: list[Architecture]
    states: list[dict[str, Tensor]]
    classes: list[str]
    preprocessing: Preprocessing
    unknown_threshold: float | None
    verdict: str

    def serving_notes(self) -> str:
        """What serving code must know that exported weights do not say."""
        notes = f"It takes {self.preprocessing.describe()}."
        if (threshold := self.unknown_threshold) is not None:
            notes += f" An image is unknown if the entropy of its softmax is above {threshold:.4f}."
        return notes


def plain_tensors(module: nn.Module) -> dict[str, Tensor]:
    """A copy of its state on the CPU, in the default layout."""
    return {key: value.cpu().contiguous().clone() for key, value in module.state_dict().items()}


def describe(model: Model) -> dict[str, str]:
    return {
        "classes": json.dumps(model.classes),
        "preprocessing": model.preprocessing.model_dump_json(),
        "unknown_threshold": json.dumps(model.unknown_threshold),
    }


def save_model(model: Model, path: Path, verdict: str = "") -> None:
    """The run's verdict goes into the file, so that it stays with a copy of it."""
    tensors = plain_tensors(model.members)
    for index, network in enumerate(model.networks):
        tensors |= {f"{index}.{k}": v.contiguous().clone() for k, v in network.carried.items()}
    metadata = {
        "format": MODEL_FORMAT,
        "format_version": str(FORMAT_VERSION),
        "architecture": json.dumps([net.architecture.model_dump() for net in model.networks]),
        "verdict": verdict,
        "checksum": checksum(tensors),
        **describe(model),
    }
    write_atomically(path, safetensors.torch.save(tensors, metadata))


def model_file(given: str | os.PathLike[str]) -> Path:
    path = Path(given).expanduser()
    return path / MODEL_FILE if path.is_dir() else path


def load_model(path: str | os.PathLike[str], module: nn.Module | None = None) -> Model:
    """Open a run folder or its model file, offline and in eval mode.

    A model adapted from an `nn.Module` of your own class needs an instance of it as `module`.
    """
    saved, networks = read_saved(path), []
    for architecture, state in zip(saved.architectures, saved.states, strict=True):
        network = Network(_backbone(architecture, module), architecture, len(saved.classes))
        network.carried = {key: state.pop(key) for key in list(state) if key.startswith(CARRIED)}
        try:
            if lacking := network.state_dict().keys() - state.keys():
                raise RuntimeError(f"it lacks {min(lacking)}")
            load_weights(network, state)
        except RuntimeError as error:
            raise InputError(f"{path} does not fit its architecture: {str(error)[:400]}") from None
        networks.append(network)
    return Model(networks, saved.classes, saved.preprocessing, saved.unknown_threshold).eval()


def read_saved(given: str | os.PathLike[str]) -> Saved:
    path = model_file(given)
    if not path.exists():
        unfinished = (path.parent / "config.toml").exists()
        hint = f" Finish its run with `sfda-engine run --resume {given}`." if unfinished else ""
        raise InputError(f"there is no model at {path}.{hint}")
    if not is_model_file(path):
        raise InputError(
            f"{path} is damaged, or is not a model that sfda-engine saved. To use your own "
            "weights, pass them to `sfda-engine run --checkpoint`."
        )
    with parsing(path, SafetensorError):
        with safe_open(path, "pt") as file:
            metadata = file.metadata()
        if (version := int(metadata["format_version"])) > FORMAT_VERSION:
            raise InputError(f"{path} was saved by a newer sfda-engine. Upgrade to open it.")
        tensors, described = safetensors.torch.load_file(path), json.loads(metadata["architecture"])
        if version > 1 and metadata["checksum"] != checksum(tensors):
            raise ValueError("its weights do not match their checksum")
        states: list[dict[str, Tensor]] = [{} for _ in described]
        for key, value in tensors.items():
            index, _, name = key.partition(".")
            states[int(index)][name] = value
        for each, state in zip(described, states, strict=True):
            if version == 1:
                _upgrade_from_version_1(each, state)
        return Saved(
            [Architecture.model_validate(each) for each in described],
            states,
            json.loads(metadata["classes"]),
            Preprocessing.model_validate_json(metadata["preprocessing"]),
            json.loads(metadata["unknown_threshold"]),
            metadata.get("verdict", ""),
        )


def _upgrade_from_version_1(architecture: dict[str, Any], state: dict[str, Tensor]) -> None:
    if architecture["backbone"] == CUSTOM:
        architecture["cut"] = [architecture["arguments"].pop("classifier")]
    origin = architecture["origin"] or {}
    for key, count in origin.pop("counters", {}).items():
        origin["keys"][key], state[CARRIED + key] = CARRIED + key, torch.tensor(count)


def _backbone(architecture: Architecture, module: nn.Module | None) -> nn.Module:
    name, arguments = architecture.backbone, architecture.arguments
    if architecture.cut is None:
        return build_backbone(name, arguments)
    if name != CUSTOM:
        return cut_off(whole_model(name, arguments), architecture.cut)
    if module is None:
        raise InputError(
            "this model was adapted from an nn.Module that only your code can build. Pass "
            "`module=YourModel()` to `sfda_engine.load_model` or `sfda_engine.export`, or export "
            "its state dict."
        )
    return cut_off(copy_of(module).cpu().float(), architecture.cut)

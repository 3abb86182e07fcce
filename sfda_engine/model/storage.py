"""Our model file: safetensors, with everything else in its metadata."""

import json
import os
from pathlib import Path

import safetensors.torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from sfda_engine.data.preprocessing import Preprocessing
from sfda_engine.errors import InputError
from sfda_engine.files import check_new_file, write_atomically
from sfda_engine.model.backbones import CUSTOM, build_backbone, copy_of
from sfda_engine.model.network import Architecture, Model, Network

MODEL_FILE = "model.safetensors"
FORMAT, FORMAT_VERSION = "sfda-engine model", 1
WORSE = "worse"
"""The verdict on a model that given labels showed to be worse than its source."""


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
    metadata = {
        "format": FORMAT,
        "format_version": str(FORMAT_VERSION),
        "architecture": json.dumps([net.architecture.model_dump() for net in model.networks]),
        "verdict": verdict,
        **describe(model),
    }
    write_atomically(path, safetensors.torch.save(plain_tensors(model.members), metadata))


def model_file(given: str | os.PathLike[str]) -> Path:
    path = Path(given).expanduser()
    return path / MODEL_FILE if path.is_dir() else path


def is_our_model(path: Path) -> bool:
    try:
        with safe_open(path, "pt") as file:
            return (file.metadata() or {}).get("format") == FORMAT
    except (OSError, SafetensorError):
        return False


def check_output(path: Path, overwrite: bool) -> None:
    """As `check_new_file`, but nothing made from a model ever replaces one."""
    if path.is_file() and is_our_model(path):
        raise InputError(f"{path} is a run's own model. Give --out another name.")
    check_new_file(path, overwrite)


def load_model(path: str | os.PathLike[str], module: nn.Module | None = None) -> Model:
    """Open a run folder or its model file, offline and in eval mode.

    A model adapted from an `nn.Module` of your own class needs an instance of it as `module`.
    """
    metadata, tensors = read_model_file(path)
    classes = json.loads(metadata["classes"])
    networks = [
        Network(_backbone(architecture, module), architecture, len(classes))
        for architecture in architectures(metadata)
    ]
    preprocessing = Preprocessing.model_validate_json(metadata["preprocessing"])
    model = Model(networks, classes, preprocessing, json.loads(metadata["unknown_threshold"]))
    try:
        model.members.load_state_dict(tensors)
    except RuntimeError as error:
        raise InputError(f"{path} does not fit its architecture: {str(error)[:400]}") from None
    return model.eval()


def read_model_file(given: str | os.PathLike[str]) -> tuple[dict[str, str], dict[str, Tensor]]:
    return read_metadata(given), safetensors.torch.load_file(model_file(given))


def read_metadata(given: str | os.PathLike[str]) -> dict[str, str]:
    path = model_file(given)
    if not path.exists():
        unfinished = (path.parent / "config.toml").exists()
        hint = f" Finish its run with `sfda-engine run --resume {given}`." if unfinished else ""
        raise InputError(f"there is no model at {path}.{hint}")
    if not is_our_model(path):
        raise InputError(
            f"{path} is damaged, or is not a model that sfda-engine saved. To use your own "
            "weights, pass them to `sfda-engine run --checkpoint`."
        )
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
    if int(metadata["format_version"]) > FORMAT_VERSION:
        raise InputError(f"{path} was saved by a newer sfda-engine. Upgrade to open it.")
    return metadata


def architectures(metadata: dict[str, str]) -> list[Architecture]:
    return [Architecture.model_validate(each) for each in json.loads(metadata["architecture"])]


def _backbone(architecture: Architecture, module: nn.Module | None) -> nn.Module:
    if architecture.backbone != CUSTOM:
        return build_backbone(architecture.backbone, architecture.arguments)
    if module is None:
        raise InputError(
            "this model was adapted from an nn.Module that only your code can build. Pass "
            "`module=YourModel()` to `sfda_engine.load_model` or `sfda_engine.export`, or export "
            "its state dict."
        )
    backbone = copy_of(module)
    backbone.set_submodule(architecture.arguments["classifier"], nn.Identity())
    return backbone


def serving_notes(path: str | os.PathLike[str]) -> str:
    """What serving code must know that exported weights do not say."""
    metadata = read_metadata(path)
    notes = f"It takes {Preprocessing.model_validate_json(metadata['preprocessing']).describe()}."
    if (threshold := json.loads(metadata["unknown_threshold"])) is not None:
        notes += f" An image is unknown if the entropy of its softmax is above {threshold:.4f}."
    return notes

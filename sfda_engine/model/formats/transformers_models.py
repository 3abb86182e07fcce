"""Transformers' image classifiers, which that library builds, loads and saves."""

import contextlib
import json
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from sfda_engine.data.class_lists import names_in
from sfda_engine.errors import InputError, first_line, some
from sfda_engine.model import backbones
from sfda_engine.model.assembly import Imported, ModelOptions, settled_preprocessing
from sfda_engine.model.backbones import CUSTOM, TRANSFORMERS
from sfda_engine.model.formats.image_processors import measured_preprocessing
from sfda_engine.model.formats.whole_modules import taken_apart
from sfda_engine.model.network import Architecture

_PROCESSOR_FILE = "preprocessor_config.json"


def describes(config: Any) -> bool:
    return isinstance(config, dict) and "model_type" in config


def is_its_module(module: nn.Module) -> bool:
    return type(module).__module__.startswith("transformers.models.")


def read(name: str, options: ModelOptions, revision: str | None = None) -> Imported:
    """`name` is a folder, or a model on the hub."""
    model, missing = pretrained("AutoModelForImageClassification", name, revision)
    if missing:
        raise InputError(f"{name} is no trained image classifier: it lacks {some(missing, 3)}.")
    processor = image_processor(name, revision)
    if not (processor or {"image_size", "mean", "std"} <= options.images.keys()):
        raise InputError(
            f"{name} has no {_PROCESSOR_FILE}. Save its image processor there, with "
            "`processor.save_pretrained`, or give --image-size, --mean and --std."
        )
    return _imported(model, processor, name, options)


def read_module(module: Any, origin: str, options: ModelOptions) -> Imported:
    """Its processor is that of the model that it was loaded from, if any."""
    name = module.name_or_path
    return _imported(module, image_processor(name) if name else None, origin, options)


def pretrained(
    kind: str, name: str, revision: str | None = None, **settings: Any
) -> tuple[Any, list[str]]:
    """The model that the auto class `kind` loads, and the keys that its checkpoint lacks."""
    transformers = backbones.transformers_library()
    try:
        model, loading = getattr(transformers, kind).from_pretrained(
            name,
            revision=revision,
            trust_remote_code=False,
            output_loading_info=True,
            dtype="auto",
            **settings,
        )
    except Exception as error:  # Its loaders and the hub's client raise many kinds.
        other = "Unrecognized configuration class" in str(error)
        cause = "it is not an image classifier" if other else first_line(error)
        raise InputError(f"Transformers cannot load {name}: {cause}") from error
    return model, sorted(loading["missing_keys"])


def image_processor(name: str, revision: str | None = None) -> Any:
    processors = backbones.transformers_library().AutoImageProcessor
    with contextlib.suppress(OSError):
        try:
            return processors.from_pretrained(name, revision=revision, trust_remote_code=False)
        except ValueError as error:
            raise InputError(f"cannot load {name}'s image processor: {first_line(error)}") from None
    return None


def tokenizer(name: str) -> Any:
    """None if it was saved without one. Transformers would then make one that knows no words."""
    transformers = backbones.transformers_library()
    try:
        transformers.utils.cached_file(name, "tokenizer_config.json")
    except OSError:
        return None
    try:
        return transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError, ImportError) as error:
        raise InputError(f"cannot load {name}'s tokenizer: {first_line(error)}") from None


def _imported(model: Any, processor: Any, origin: str, options: ModelOptions) -> Imported:
    options.allow_only("a Transformers model")
    config = model.config
    task = getattr(config, "problem_type", None)
    if task == "regression" or (task == "multi_label_classification" and config.num_labels > 1):
        raise InputError(f"{origin} was trained for {task}. Only single-label classifiers adapt.")
    usual = backbones.usual_preprocessing(CUSTOM)
    usual["image_size"] = getattr(config, "image_size", None) or usual["image_size"]
    usual["channels"] = getattr(config, "num_channels", 3)
    if processor:
        usual |= measured_preprocessing(processor, usual["channels"], origin, options.images)
    preprocessing = settled_preprocessing(usual, options.images)

    saved = json.loads(config.to_json_string(use_diff=False))
    saved.pop("_name_or_path", None)
    arguments = {"config": saved | {"architectures": [type(model).__name__]}}
    name = TRANSFORMERS + config.model_type
    with torch.device("meta"):
        rebuilt = backbones.whole_model(name, arguments)
    if _outline(rebuilt) != _outline(model):  # Its owner changed what the config describes.
        name, arguments = CUSTOM, {}
    network = taken_apart(model, name, arguments, preprocessing, origin)
    if processor and name != CUSTOM:
        network.came_with({_PROCESSOR_FILE: processor.to_json_string()})
    names = names_in(config.id2label)
    unnamed = names == [f"LABEL_{n}" for n in range(config.num_labels)]
    named = names and not unnamed and len(names) == network.class_count
    return Imported(network, preprocessing, f"{name} from {origin}", names if named else None)


def _outline(model: nn.Module) -> list[object]:
    shapes = [(key, value.shape) for key, value in model.state_dict().items()]
    return [*map(type, model.modules()), *shapes]


def folder_contents(architecture: Architecture, weights: Mapping[str, Tensor]) -> dict[str, bytes]:
    """By name, the files that `save_pretrained` writes for these weights."""
    model: Any = backbones.whole_model(architecture.backbone, architecture.arguments)
    model.load_state_dict(weights, assign=True)
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        return {path.name: path.read_bytes() for path in Path(folder).iterdir()}

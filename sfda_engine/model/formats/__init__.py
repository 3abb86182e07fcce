"""Turning what a user brings into a network. Each family of checkpoint has a module here."""

import re
from pathlib import Path
from typing import Any

from torch import nn

from sfda_engine.errors import InputError, first_line, some
from sfda_engine.files import is_model_file, read_json
from sfda_engine.hooks.head import Head
from sfda_engine.model import backbones
from sfda_engine.model.assembly import (
    RESEARCH_RESIZE,
    Imported,
    ModelOptions,
    build_network,
    settled_preprocessing,
)
from sfda_engine.model.digit_nets import DIGIT_NETS
from sfda_engine.model.formats import (
    own_modules,
    shot_files,
    timm_models,
    torchvision_models,
    transformers_models,
)
from sfda_engine.model.formats.checkpoints import CONFIG, FOLDER_WEIGHTS, SUFFIXES, read_checkpoint
from sfda_engine.model.formats.state_dicts import from_state_dict
from sfda_engine.model.storage import load_model, model_file

_HUB_NAME = re.compile(r"(?P<marked>hf[-_]hub:)?(?P<name>\w[\w.-]*/[\w.-]+)(?:@(?P<revision>.+))?")


def new_network(backbone: str, class_count: int, options: ModelOptions) -> Imported:
    """A backbone with its published weights, if it has any, and an untrained head."""
    options.allow_only("a model that is trained here", "backbone")
    name = backbones.resolve_name(backbone)
    small = name in DIGIT_NETS
    usual = backbones.usual_preprocessing(name) | ({} if small else RESEARCH_RESIZE)
    preprocessing = settled_preprocessing(usual, options.images)
    network = build_network(name, Head.bottleneck(small), class_count, preprocessing, not small)
    return Imported(
        network, preprocessing, f"{name}, {'random' if small else 'pretrained'} weights"
    )


def import_network(checkpoint: str | nn.Module, options: ModelOptions) -> Imported:
    if isinstance(checkpoint, nn.Module):
        return own_modules.read(checkpoint, options)
    path = Path(checkpoint).expanduser()
    if not path.exists():
        return _from_hub(checkpoint, options)
    if is_model_file(model_file(path)):
        return _from_our_file(path, options)
    if (path / shot_files.FILES[0]).exists():
        return shot_files.read(path, options)
    folder = path.parent if path.name in FOLDER_WEIGHTS else path
    if (folder / CONFIG).is_file():
        config = read_json(folder / CONFIG)
        if timm_models.describes(config):
            return timm_models.read_folder(path, config, str(path), options)
        if transformers_models.describes(config):
            return transformers_models.read(str(folder), options)
    if not model_file(path).exists():
        inside = [each.name for each in sorted(path.iterdir()) if each.suffix in SUFFIXES]
        remedy = f" Give --checkpoint one of its files: {some(inside)}." if inside else ""
        raise InputError(f"{path} holds neither a finished run nor a model's folder.{remedy}")
    return _from_file(model_file(path), options)


def _from_file(path: Path, options: ModelOptions) -> Imported:
    checkpoint = read_checkpoint(path, options.weights)
    saved = checkpoint.arguments
    named = (saved.get(key) for key in ("model", "arch", "model_name", "backbone"))
    own = next((name for name in named if isinstance(name, str)), None)
    if not (name := options.backbone or own):
        raise InputError(f"{path} does not say what network it is. Add --backbone NAME.")
    if own and name == backbones.family(own):
        name = own  # It may have a tag, which sets the preprocessing.
    if torchvision_models.saved_by_its_script(saved, name):
        blueprints = [torchvision_models.blueprint(name, saved)]
    elif timm_models.saved_by_its_script(saved, name):
        blueprints = [timm_models.script_blueprint(name, saved)]
    else:
        # Some names, such as convnext_tiny, belong to both libraries, with different keys.
        blueprints = [
            (timm_models if backbones.is_timm(each) else torchvision_models).blueprint(each, saved)
            for each in backbones.meanings(name)
        ]
    return from_state_dict(checkpoint, blueprints, str(path), options)


def _from_our_file(path: Path, options: ModelOptions) -> Imported:
    options.allow_only("a run's model", "backbone")
    model = load_model(path)
    if len(model.networks) > 1:
        raise InputError(f"{path} is an ensemble. Give --checkpoint once for each of its members.")
    network = model.networks[0]
    name = network.architecture.backbone
    if options.backbone and backbones.family(options.backbone) != backbones.family(name):
        raise InputError(f"{path} is a {name}, not a {options.backbone}. Leave out --backbone.")
    preprocessing = settled_preprocessing(model.preprocessing.model_dump(), options.images)
    if backbones.feature_width(network.backbone, preprocessing) != network.architecture.width:
        raise InputError(f"{path} takes images of {model.preprocessing.image_size} px only.")
    return Imported(network, preprocessing, f"{name} from {path}", model.classes)


def _from_hub(given: str, options: ModelOptions) -> Imported:
    match = _HUB_NAME.fullmatch(given)
    # A slip in a path must not be sent to the hub as a model's name.
    if given.endswith(SUFFIXES) or ("/" in given and Path(given.partition("/")[0]).is_dir()):
        raise InputError(f"there is no file or folder {given}.")
    if not match:
        return timm_models.read_published(given, options)
    name, revision = match["name"], match["revision"]
    config = read_json(_download(name, revision, [CONFIG]))
    if timm_models.describes(config):
        weights = _download(name, revision, FOLDER_WEIGHTS)
        return timm_models.read_folder(weights, config, given, options)
    if transformers_models.describes(config):
        return transformers_models.read(name, options, revision)
    raise InputError(f"{given} is a model of neither timm nor Transformers, by its {CONFIG}.")


def _download(name: str, revision: str | None, choices: Any) -> Path:
    """The first of `choices` that a model on the hub has."""
    from huggingface_hub import errors, hf_hub_download

    for file in choices:
        try:
            return Path(hf_hub_download(name, file, revision=revision))
        except Exception as error:  # The hub's client raises many kinds.
            absent = isinstance(error, errors.EntryNotFoundError)
            if not absent or isinstance(error, errors.LocalEntryNotFoundError):
                raise InputError(
                    f"there is no file {name}, and the hub gives no such model: {first_line(error)}"
                ) from None
    raise InputError(
        f"{name} has no {' or '.join(choices)}, so it is a model of neither timm nor Transformers."
    )

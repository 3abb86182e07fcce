"""A run's options. Flags beat the config file, which beats the presets."""

import ast
import os
import re
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from sfda_engine.api.presets import DEMO, PRESETS
from sfda_engine.data.suffixes import is_image_name
from sfda_engine.errors import InputError, unknown
from sfda_engine.files import read_text
from sfda_engine.hooks.marks import ADAPT
from sfda_engine.plugin.selection import Selection, needs, select, split_choice
from sfda_engine.settings import Settings, checked_depth, validated

DEFAULT_PLUGIN = "auto"
DEFAULT_BACKBONE = "resnet50"
CONFIG_VERSION = 2

IMAGE_OPTIONS = (
    "image_size",
    "mean",
    "std",
    "crop",
    "resize",
    "interpolation",
    "flip",
    "bgr",
    "white_level",
)
MODEL_OPTIONS = ("backbone", "backbone_argument", "weights", "head_activation", "classes")
_REPEATABLE = ("source", "checkpoint", "target", "labeled_target", "eval")
_SETS = ("source", "target", "labeled_target", "eval", "source_validation")
_DATA = (*_SETS, "checkpoint", "source_predictions")
_PATHS = (*_DATA, "data_root", "classes", "class_prior", "guide", "class_descriptions", "verify")
STAGE_FLAGS = ("epochs", "batch_size", "learning_rate")
_OBJECT = "<Python object"
_DURATION, _UNITS = r"(\d+(?:\.\d+)?)(h|min|m|s)", {"h": 3600, "m": 60, "s": 1}


def is_object(given: str) -> bool:
    """Whether it is the placeholder of a module or a dataset."""
    return given.startswith(_OBJECT)


def _listed(value: Any) -> Sequence[Any]:
    return value if isinstance(value, list | tuple) else [value]


def _numbers(value: object) -> object:
    return value.replace(",", " ").split() if isinstance(value, str) else _listed(value)


def _any_depth(value: object) -> object:
    return value if value == "auto" else checked_depth(value)


def _switch(value: object) -> object:
    return ("on" if value else "off") if isinstance(value, bool) else value


def _seconds(value: object) -> object:
    if not isinstance(value, str):
        return value
    text = value.lower().replace(" ", "")
    if not re.fullmatch(f"({_DURATION})+", text):
        raise ValueError("give a time with its unit, such as 90s, 10m or 1h30m")
    return sum(float(n) * _UNITS[unit[0]] for n, unit in re.findall(_DURATION, text))


def _keywords(value: Any) -> object:
    """From `key=value` texts, whose values are Python's literals or else plain words."""
    if isinstance(value, Mapping):
        return value
    keywords = {}
    for key, equals, text in (each.partition("=") for each in _listed(value)):
        if not equals:
            raise ValueError("write KEY=VALUE")
        try:
            keywords[key.strip()] = ast.literal_eval(
                text.capitalize() if text in ("true", "false") else text
            )
        except ValueError, SyntaxError:
            keywords[key.strip()] = text
    return keywords


Activation = Literal[
    "relu", "gelu", "silu", "tanh", "elu", "leaky_relu", "hardswish", "sigmoid", "none"
]
Names = Annotated[list[str], BeforeValidator(_listed), Field(default_factory=list)]
Numbers = Annotated[list[float], BeforeValidator(_numbers)]


class Config(Settings):
    """The options that are not a plugin's or a stage's. `sfda-engine run --help` explains them."""

    plugin: Names
    preset: Names
    checkpoint: Names
    backbone: str | None = None
    backbone_argument: Annotated[dict[str, Any], BeforeValidator(_keywords)] | None = None
    weights: Literal["ema", "plain"] | None = None
    head_activation: Activation | None = None
    verify: str | None = None
    classes: str | list[str] | None = None
    source: Names
    source_validation: str | None = None
    source_predictions: str | None = None
    target: Names
    labeled_target: Names
    shots: int | None = Field(default=None, ge=1)
    eval: Names
    data_root: str | None = None
    open_set: bool = False
    online: Literal["listed", "shuffled"] | None = None
    image_size: int | str | list[int] | None = None
    mean: Numbers | None = None
    std: Numbers | None = None
    crop: float | None = None
    resize: str | None = None
    interpolation: str | None = None
    flip: bool | None = None
    bgr: bool | None = None
    white_level: int | None = None
    depth: Annotated[Literal["auto", "head", "all"] | int, BeforeValidator(_any_depth)] = "all"
    guide: str | None = None
    class_descriptions: str | None = None
    class_prior: str = "auto"
    guard: Annotated[Literal["on", "off"], BeforeValidator(_switch)] = "on"
    budget: Annotated[float, BeforeValidator(_seconds), Field(gt=0)] | None = None
    seed: int = 0
    device: str = "auto"
    devices: int = Field(default=1, ge=1)
    report: bool = True
    embed_photos: bool = False
    profile: bool = False
    precision: Literal["auto", "float32", "bfloat16"] = "auto"

    @property
    def is_demo(self) -> bool:
        return not any(getattr(self, name) for name in _DATA)


Sections = dict[str, dict[str, Any]]


@dataclass(frozen=True)
class Options:
    """Attributes:
    sections: The settings of plugins and stages, by their name.
    asked: Those of them that the user gave, and that must therefore exist.
    typed: Those of them that came as flags, and so beat the config file.
    objects: Modules and datasets, by the placeholders that stand for them in `config`.
    """

    config: Config
    selections: list[Selection]
    sections: Sections
    asked: Sections
    typed: Sections
    objects: Mapping[str, Any] = field(default_factory=dict)

    def from_adapt(self, stage: str) -> dict[str, Any]:
        """What a shared stage takes of `--epochs` and its like. Its own, given as directly, win."""
        taken: dict[str, Any] = {}
        for given in (self.asked, self.typed):
            for key in STAGE_FLAGS:
                if key in given.get(stage, {}):
                    taken.pop(key, None)
                elif key in given.get(ADAPT, {}):
                    taken[key] = given[ADAPT][key]
        return taken

    def value(self, given: str) -> Any:
        if is_object(given) and given not in self.objects:
            raise InputError(f"this run was given a {given[1:-1]}. Pass it again, from Python.")
        return self.objects.get(given, given)


def resolve(given: Mapping[str, Any], config_file: Path | None, main_stage: str) -> Options:
    """`given` holds the flags, and `--epochs` and its like set `main_stage`."""
    objects: dict[str, Any] = {}
    user = _read_config(config_file, main_stage) if config_file else {}
    flags = _flatten(given, Path(), main_stage, objects)
    user |= flags
    asked = _split(user)
    first = validated(Config, asked.pop("", {}))
    adapting = main_stage != "source"
    selections = select(first.plugin or [DEFAULT_PLUGIN]) if adapting else []
    defaults: dict[str, Any] = {"plugin": [DEFAULT_PLUGIN]} if adapting else {}
    whole = (s.manifest for s in selections if s.parts is None and s.name == s.family)
    # One that only watches, such as a logger, is no method, wherever it is named.
    if method := next((m for m in whole if m.terms or m.includes or m.defaults), None):
        defaults |= method.defaults
    for name in [DEMO] * first.is_demo + first.preset:
        defaults |= _preset(name, selections)
    for selection in selections:
        defaults |= _own_keys(selection, selection.pinned)
    if first.checkpoint:
        defaults.pop("backbone", None)
    if any(_npz_file(path) for path in [*first.source, *first.target]):
        defaults.setdefault("flip", False)  # Such files mostly hold digits or letters.
    if first.is_demo and needs(selections, "labeled_target"):
        defaults["shots"] = 3
    sections = _split(defaults | user)
    config = validated(Config, sections.pop("", {}))
    return Options(config, selections, sections, asked, _split(flags), objects)


def _preset(name: str, selections: Sequence[Selection]) -> dict[str, Any]:
    known = {*PRESETS, *(preset for s in selections for preset in s.manifest.presets)}
    if name not in known:
        raise unknown("preset", name, known)
    values = dict(PRESETS.get(name, {}))
    for selection in reversed(selections):  # The first plugin named has the last word.
        preset = selection.manifest.presets.get(name, {})
        own = selection.manifest.settings.model_fields
        whole = selection.parts is None
        values |= _own_keys(selection, {k: v for k, v in preset.items() if whole or k in own})
    return values


def _own_keys(selection: Selection, values: Mapping[str, Any]) -> dict[str, Any]:
    """A manifest may leave its own name off its settings."""
    own = selection.manifest.settings.model_fields
    return {f"{selection.name}.{key}" if key in own else key: v for key, v in values.items()}


def _read_config(path: Path, main_stage: str) -> dict[str, Any]:
    try:
        content = tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        hint = " Put Windows paths in 'single quotes'." if "\\" in read_text(path) else ""
        raise InputError(f"{path} is not valid TOML: {error}.{hint}") from None
    if content.pop("format_version", CONFIG_VERSION) not in range(1, CONFIG_VERSION + 1):
        raise InputError(f"{path} was written by a newer sfda-engine. Upgrade to use it.")
    options = {key.replace("-", "_"): v for key, v in content.items() if not isinstance(v, dict)}
    tables = {key: value for key, value in content.items() if isinstance(value, dict)}
    nested, options["backbone_argument"] = (
        tables.pop("set", {}),
        tables.pop("backbone_argument", options.get("backbone_argument")),
    )
    return _flatten({**options, "set": tables | nested}, path.parent, main_stage, {})


def as_config(options: Mapping[str, Any], sections: Sections) -> dict[str, Any]:
    """What `_read_config` reads back. A section with an option's name goes under `set`."""
    nested = {name: values for name, values in sections.items() if name in Config.model_fields}
    plain = {name: values for name, values in sections.items() if name not in nested}
    return {"format_version": CONFIG_VERSION, **options, **plain, "set": nested or None}


def _flatten(
    given: Mapping[str, Any], folder: Path, main_stage: str, objects: dict[str, Any]
) -> dict[str, Any]:
    """One dict, with `section.key` for settings, absolute paths and placeholders for objects."""

    def located(name: str, value: Any, position: int = 0) -> Any:
        if not isinstance(value, str | os.PathLike):
            objects[placeholder := f"{_OBJECT} as {name} {position + 1}>"] = value
            return placeholder
        path = Path(os.path.normpath((folder / Path(value).expanduser()).absolute()))
        return str(path) if (_npz_file(str(path)) or path).exists() else os.fspath(value)

    flat: dict[str, Any] = {}
    for name, value in given.items():
        if value is None or name == "set":
            continue
        if name == "plugin":
            flat[name] = [_located_plugin(os.fspath(each), folder) for each in _listed(value)]
        elif name == "class_prior" and value in ("auto", "uniform"):
            flat[name] = value
        elif name in STAGE_FLAGS:
            flat[f"{main_stage}.{name}"] = value
        elif name not in _PATHS or (name == "classes" and isinstance(value, list | tuple)):
            flat[name] = value
        elif (
            name in _REPEATABLE and isinstance(value, list | tuple) and not _is_one_set(name, value)
        ):
            several = [located(name, each, position) for position, each in enumerate(value)]
            flat[name] = (
                several if name in ("source", "checkpoint") else list(dict.fromkeys(several))
            )
        else:
            flat[name] = located(name, value)
    return assignments(given.get("set") or {}) | flat


def _npz_file(path: str) -> Path | None:
    """Less any `:SPLIT`."""
    match = re.fullmatch(r"(.*\.npz)(:\w+)?", path)
    return Path(match[1]) if match else None


def _is_one_set(name: str, items: Sequence[Any]) -> bool:
    """In Python a list may be a dataset itself, of images, their files, pairs or dicts."""
    if name == "checkpoint" or not items:
        return False
    if isinstance(first := items[0], str | os.PathLike):
        return isinstance(first, Path) and all(is_image_name(str(each)) for each in items)
    return (
        isinstance(first, tuple | Mapping)
        or hasattr(first, "shape")
        or not hasattr(first, "__len__")
    )


def _located_plugin(typed: str, folder: Path) -> str:
    name, _ = split_choice(typed)
    file = os.path.abspath(folder / Path(name).expanduser())  # noqa: PTH100
    return file + typed.removeprefix(name) if name.endswith(".py") else typed


def assignments(given: Mapping[str, Any] | Sequence[str]) -> dict[str, Any]:
    if not isinstance(given, Mapping):
        pairs = [text.partition("=") for text in ([given] if isinstance(given, str) else given)]
        if malformed := [key for key, equals, _ in pairs if not equals]:
            raise InputError(f"--set {malformed[0]} has no value. Write --set NAME.setting=value.")
        given = {key.strip(): value.strip() for key, _, value in pairs}
    flat: dict[str, Any] = {}
    for key, value in given.items():
        if isinstance(value, Mapping):
            flat |= {f"{key}.{inner}": each for inner, each in value.items()}
        elif "." in key:
            flat[key] = value
        else:
            raise InputError(f"--set {key}: name its plugin or stage too, as in adapt.epochs=5.")
    return flat


def _split(flat: Mapping[str, Any]) -> Sections:
    sections: Sections = {}
    for key, value in flat.items():
        section, _, name = key.rpartition(".")
        sections.setdefault(section, {})[name.replace("-", "_")] = value
    return sections

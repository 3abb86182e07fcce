"""What a benchmark was asked for. Flags beat its TOML file."""

import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from sfda_engine.api.options import IMAGE_OPTIONS, MODEL_OPTIONS, Names, assignments, resolve
from sfda_engine.benchmarking.suites import SUITES, Suite
from sfda_engine.errors import InputError, unknown
from sfda_engine.files import PathLike, parsing, read_text
from sfda_engine.hooks.marks import ADAPT, SOURCE
from sfda_engine.settings import Settings, validated

RUNNING = ("device", "precision")
FOR_MODELS = (*MODEL_OPTIONS, *IMAGE_OPTIONS)
FOR_ROWS = ("depth", "class_prior", "guard", "preset")
"""The options of `run` that a row may have of its own."""
_OF_RUNS = {*RUNNING, *FOR_MODELS, "depth", "class_prior", "preset", "shots"}
_PATHS = ("data", "out", "classes", "class_descriptions", "class_prior", "guide")

Protocol = Literal["closed", "partial", "open", "multi-source", "online"]


class RowSpec(Settings):
    """A row as it was given: its plugins, its settings, and its own options of `run`."""

    method: str
    name: str | None = None
    set: Annotated[dict[str, Any], BeforeValidator(assignments)] = Field(default_factory=dict)
    options: dict[str, Any] = Field(default_factory=dict)

    @classmethod
    def of(cls, given: str | Mapping[str, Any]) -> RowSpec:
        """From a table, or from `[NAME: ]PLUGIN ... [KEY=VALUE ...]`."""
        if isinstance(given, str):
            name, _, rest = given.rpartition(": ")
            pairs = dict(word.split("=", 1) for word in rest.split() if "=" in word)
            plugins = [word for word in rest.split() if "=" not in word]
            given = {"name": name.strip() or None, "method": " ".join(plugins), **pairs}
        fields = {key: given[key] for key in ("name", "method") if key in given}
        rest_of_it = {key: value for key, value in given.items() if key not in (*fields, "set")}
        settings = {k: v for k, v in rest_of_it.items() if "." in k or isinstance(v, Mapping)}
        options = {k.replace("-", "_"): v for k, v in rest_of_it.items() if k not in settings}
        for key in options.keys() - FOR_ROWS:
            raise unknown("option of a row", key, FOR_ROWS)
        fields |= {"set": assignments(given.get("set", {})) | assignments(settings)}
        spec = validated(cls, {**fields, "options": options})
        if not spec.method.strip():
            raise InputError("a row must name a plugin, as in `NAME: shot adapt.epochs=5`.")
        return spec.but(method=" ".join(spec.method.split()))


def _rows(given: Any) -> list[RowSpec]:
    return [RowSpec.of(each) for each in ([given] if isinstance(given, str | Mapping) else given)]


def _label_budget(given: object) -> str:
    if not re.fullmatch(r"[1-9]\d*|\d{1,2}(\.\d+)?%", text := str(given)):
        raise ValueError("give a number of images, or a share such as 5%")
    return text


class Study(Settings):
    """`sfda-engine benchmark --help` explains these. `options` go to the runs."""

    suite: str = "folder"
    data: Path
    method: Annotated[list[RowSpec], BeforeValidator(_rows), Field(min_length=1)]
    task: Names
    protocol: Protocol = "closed"
    shared_classes: int | None = Field(default=None, ge=2)
    order: Literal["listed", "shuffled"] | None = None
    checkpoint: Names
    guide: str | None = None
    class_descriptions: str | None = None
    labels: Annotated[str, BeforeValidator(_label_budget)] | None = None
    set: dict[str, list[Any]] = Field(default_factory=dict)
    seeds: int = Field(default=3, ge=1)
    per_class: bool = False
    against: str | None = None
    devices: int = Field(default=1, ge=1)
    out: Path | None = None
    options: dict[str, Any] = Field(default_factory=dict)

    @property
    def kind(self) -> Suite:
        return SUITES[self.suite]

    @property
    def folder(self) -> Path:
        return (self.out or Path("runs", f"benchmark-{self.suite}")).expanduser().absolute()

    @property
    def source_settings(self) -> dict[str, Any]:
        return {key: each[0] for key, each in self.set.items() if key.startswith(f"{SOURCE}.")}

    @property
    def online(self) -> str | None:
        """A folder lists its images class by class, so they are shuffled unless told not."""
        return (self.order or "shuffled") if self.protocol == "online" else None

    @property
    def presets(self) -> list[str]:
        """Training every layer is the papers' recipe, so it takes their preset unless told not."""
        given = self.options.get("preset")
        if given or self.options.get("depth", "all") != "all":
            return [given] if isinstance(given, str) else list(given or ())
        return [self.kind.preset] if self.kind.preset else []

    @property
    def follows_the_papers(self) -> bool:
        changed = self.options.keys() - {*RUNNING, "preset", "depth"}
        usual = self.protocol == "closed" and not (self.checkpoint or self.source_settings)
        whole = self.options.get("depth", "all") == "all"
        return usual and whole and not changed and self.presets == [self.kind.preset]

    def shared(self) -> dict[str, str]:
        """What every cell of a folder has in common, and that their names therefore leave out."""
        shared = {key: value for key, value in self.options.items() if key != "device"}
        shared |= {"suite": self.kind.title, "data": self.data, **self.source_settings}
        own = {"protocol", "shared_classes", "order", "checkpoint"}
        shared |= {k: v for k, v in self.model_dump(include=own).items() if v and v != "closed"}
        return {key: str(value) for key, value in shared.items()}


def read_study(flags: Mapping[str, Any], config: PathLike | None) -> Study:
    given = {k: _as_text(v) for k, v in flags.items() if v not in (None, [], ())}
    saved = _read_file(Path(config).expanduser()) if config else {}
    settings = assignments(saved.pop("set", {})) | assignments(given.pop("set", {}))
    given = saved | given
    if (epochs := given.pop("epochs", None)) is not None:
        settings[f"{ADAPT}.epochs"] = epochs
    options = {name: given.pop(name) for name in list(given) if name in _OF_RUNS}
    for name in given.keys() - (known := {*Study.model_fields} - {"options"}):
        raise unknown("option", name, known | _OF_RUNS)
    for name in (name for name in ("data", "method") if name not in given):
        raise InputError(f"a benchmark needs --{name}, as a flag or in its --config file.")
    resolve({**options, "preset": None, "target": "any"}, None, ADAPT)
    given |= {"set": {key: values_of(each) for key, each in settings.items()}, "options": options}
    study = validated(Study, given | {"data": Path(given["data"]).expanduser().resolve()})
    _check(study)
    return study


def values_of(value: Any) -> list[Any]:
    """A list or commas make a sweep."""
    if isinstance(value, str):
        return list(dict.fromkeys(each.strip() for each in value.split(",")))
    return list(value) if isinstance(value, list | tuple) else [value]


def _as_text(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return list(map(_as_text, value))
    return str(value) if isinstance(value, Path) else value


def _read_file(path: Path) -> dict[str, Any]:
    """Paths in it are relative to it. A table that is no option holds settings, as for `run`."""
    with parsing(path):
        content = tomllib.loads(read_text(path))

    def beside(text: Any) -> Any:
        found = isinstance(text, str) and (path.parent / text).exists()
        return str((path.parent / text).absolute()) if found else text

    tables = {k for k, v in content.items() if isinstance(v, dict)} - {"set", "backbone_argument"}
    settings = {name: content.pop(name) for name in sorted(tables)} | content.pop("set", {})
    options = {key.replace("-", "_"): value for key, value in content.items()}
    options |= {key: beside(options[key]) for key in _PATHS if key in options}
    if "out" in options:
        options["out"] = path.parent / Path(options["out"]).expanduser()
    given = validated(_Lists, {k: options.pop(k) for k in _Lists.model_fields if k in options})
    parts = [each.rpartition("=") for each in given.checkpoint]
    rows = [*map(RowSpec.of, given.method), *map(RowSpec.of, given.row)]
    located = [
        {"name": row.name, "set": row.set, **row.options}
        | {"method": " ".join(beside(x) if x.endswith(".py") else x for x in row.method.split())}
        for row in rows
    ]
    options |= {"method": located} if located else {}
    return options | {"set": settings, "checkpoint": [a + b + beside(c) for a, b, c in parts]}


class _Lists(Settings):
    method: Names
    checkpoint: Names
    row: list[dict[str, Any]] = Field(default_factory=list)


def _check(study: Study) -> None:
    if study.suite not in SUITES:
        raise unknown("suite", study.suite, SUITES)
    for key in (key for key in study.source_settings if len(study.set[key]) > 1):
        raise InputError(f"{key} cannot be swept: rows start from the same source models.")
    refusals = {
        "--shared-classes goes with --protocol partial or open, which need it": (
            bool(study.shared_classes) != (study.protocol in ("partial", "open"))
        ),
        "--order goes with --protocol online": study.order and study.protocol != "online",
        "--class-descriptions is read by a guide. Add --guide": (
            study.class_descriptions and not study.guide
        ),
        "--labels and --shots each choose the labelled images. Give one": (
            study.labels and "shots" in study.options
        ),
        "--labels looks at the whole target, and asks only of known classes. It goes with "
        "--protocol closed, partial or multi-source": (
            study.labels and study.protocol in ("online", "open")
        ),
        "the robustness suite has a protocol of its own": (
            study.kind.stresses and study.protocol != "closed"
        ),
        "with --checkpoint no source model is trained, so `source` has no settings": (
            study.checkpoint and study.source_settings
        ),
    }
    for message in (message for message, applies in refusals.items() if applies):
        raise InputError(f"{message}.")

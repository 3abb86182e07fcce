"""The next command to type, with the options that the user has already given."""

import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from sfda_engine.api.options import IMAGE_OPTIONS, MODEL_OPTIONS, Config, is_object
from sfda_engine.results.folder import RunFolder

_CARRIED = ("checkpoint", *MODEL_OPTIONS, *IMAGE_OPTIONS, "data_root", "target", "labeled_target")
_FIRST_ROUND = 30
"""Labels that take about ten minutes."""


def suggest_command(config: Config, run: RunFolder) -> str:
    """From the source model, as labels are best added to that. Failing that, from the run's."""
    options = _carried(config)
    if len(config.checkpoint) != 1 or isinstance(config.classes, list):
        model = run.source_model if run.source_model.exists() else run.path
        options = {"checkpoint": model, "data_root": config.data_root, "target": config.target}
    options["target"] = config.target or "IMAGES"
    return _typed("suggest", options | {"count": _FIRST_ROUND, "out": run.path / "labels.csv"})


def run_command(config: Config, labels: Path) -> str:
    return _typed("run", _carried(config) | {"labeled_target": [*config.labeled_target, labels]})


def _carried(config: Config) -> dict[str, Any]:
    return {name: getattr(config, name) for name in _CARRIED}


def _typed(command: str, options: Mapping[str, Any]) -> str:
    words = (word for name, value in options.items() for word in _words(name, value))
    return shlex.join(["sfda-engine", command, *words])


def _words(name: str, value: Any) -> Iterator[str]:
    flag = name.replace("_", "-")
    if isinstance(value, bool):
        yield from [f"--{flag}"] if value else ["--no-flip"] * (name == "flip")
        return
    if isinstance(value, dict):
        value = [f"{key}={each!r}" for key, each in value.items()]
    elif isinstance(value, list) and name in IMAGE_OPTIONS:
        value = ("x" if name == "image_size" else ",").join(map(str, value))
    elif isinstance(value, list) and name == "classes":
        value = "FILE"
    for each in [] if value is None else value if isinstance(value, list) else [value]:
        yield from (f"--{flag}", name.upper() if is_object(str(each)) else _nearby(str(each)))


def _nearby(text: str) -> str:
    path, here = Path(text), Path.cwd()
    return str(path.relative_to(here)) if path.is_relative_to(here) else text

"""`report`: several finished runs on one page."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from sfda_engine.errors import InputError
from sfda_engine.files import Output, PathLike, parsing, read_text, short_paths
from sfda_engine.results.folder import RunFolder
from sfda_engine.results.pages import render
from sfda_engine.results.summary import Result

_CURVES = {
    "accuracy": "Accuracy on the target (%)",
    "pseudo_label_accuracy": "Accuracy of the pseudo-labels (%)",
    "neighbour_consistency": "Neighbour consistency (no labels; not an accuracy)",
}


def report(
    runs: Sequence[PathLike], *, out: PathLike = "comparison.html", overwrite: bool = False
) -> list[Result]:
    """Write a page that compares finished runs, and return their results. It embeds no photos."""
    folders = [RunFolder(Path(run).expanduser()) for run in runs]
    if not folders:
        raise InputError("there is nothing to compare. Give one run folder or more.")
    for folder in (folder for folder in folders if not folder.is_finished):
        resume = (
            f" Finish it with `sfda-engine run --resume {folder.path}`." * folder.config.exists()
        )
        raise InputError(f"{folder.path} holds no finished run.{resume}")
    output = Output(Path(out).expanduser(), overwrite)
    results = [Result.load(folder.path) for folder in folders]
    listed = [_flat(folder.read_config()) for folder in folders]
    places = [str(folder.path.absolute()) for folder in folders]
    short = short_paths(text for config in listed for texts in config.values() for text in texts)
    configs = [{k: " ".join(map(short.__getitem__, v)) for k, v in each.items()} for each in listed]
    histories = list(map(_history, folders))
    keys = dict.fromkeys(key for config in configs for key in config)
    settings = {key: [config.get(key, "") for config in configs] for key in keys}
    page = render(
        "comparison",
        results=results,
        names=list(map(short_paths(places).get, places)),
        guides=[config.get("guide") for config in configs],
        plugins=[config.get("plugin", "") for config in configs],
        same_data=len({(c.get("target"), c.get("eval")) for c in configs}) == 1,
        differences={key: values for key, values in settings.items() if len(set(values)) > 1},
        charts={
            title: [[line[key] for line in history if key in line] for history in histories]
            for key, title in _CURVES.items()
        },
    )
    output.write(page)
    return results


def _history(folder: RunFolder) -> list[dict[str, float]]:
    with parsing(folder.metrics):
        lines = ({**json.loads(line)} for line in read_text(folder.metrics).splitlines())
        return [{key: float(line[key]) for key in _CURVES if key in line} for line in lines]


def _flat(config: dict[str, Any], section: str = "") -> dict[str, list[str]]:
    flat: dict[str, list[str]] = {}
    for key, value in config.items():
        if isinstance(value, dict):
            flat |= _flat(value, "" if key == "set" else f"{key}.")
        else:
            flat[section + key] = list(map(str, value if isinstance(value, list) else [value]))
    return flat

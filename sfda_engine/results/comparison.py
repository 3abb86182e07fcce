"""`report`: several finished runs on one page."""

import json
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from sfda_engine.errors import InputError
from sfda_engine.files import PathLike, check_new_file, read_text
from sfda_engine.results.folder import RunFolder
from sfda_engine.results.pages import write_page
from sfda_engine.results.summary import Result

_CURVES = {
    "accuracy": "Accuracy on the target (%)",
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
    check_new_file(Path(out), overwrite)
    results = [Result.load(folder.path) for folder in folders]
    configs = [_flat(tomllib.loads(read_text(folder.config))) for folder in folders]
    histories = [list(map(json.loads, read_text(f.metrics).splitlines())) for f in folders]
    keys = dict.fromkeys(key for config in configs for key in config)
    settings = {key: [config.get(key, "") for config in configs] for key in keys}
    write_page(
        "comparison",
        Path(out),
        results=results,
        plugins=[config.get("plugin", "") for config in configs],
        same_data=len({(c.get("target"), c.get("eval")) for c in configs}) == 1,
        differences={key: values for key, values in settings.items() if len(set(values)) > 1},
        charts={
            title: [[line[key] for line in history if key in line] for history in histories]
            for key, title in _CURVES.items()
        },
    )
    return results


def _flat(config: dict[str, Any], section: str = "") -> dict[str, str]:
    flat: dict[str, str] = {}
    for key, value in config.items():
        if isinstance(value, dict):
            flat |= _flat(value, "" if key == "set" else f"{key}.")
        else:
            flat[section + key] = (
                " ".join(map(str, value)) if isinstance(value, list) else str(value)
            )
    return flat

"""The checks on a run that need no torch, so that a slip is refused at once."""

import os
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sfda_engine.api.options import Config, Options, resolve
from sfda_engine.errors import InputError
from sfda_engine.files import read_text
from sfda_engine.hookspecs import ADAPT, SOURCE
from sfda_engine.plugin.selection import check_needs
from sfda_engine.results.folder import RunFolder

PathLike = str | os.PathLike[str]
_ADAPTATION_ONLY = (
    *("plugin", "checkpoint", "target", "labeled_target", "shots", "source_predictions"),
    "open_set",
)


@dataclass(frozen=True)
class Request:
    options: Options
    folder: RunFolder
    resuming: bool


def request(
    given: Mapping[str, Any],
    out: PathLike | None,
    config: PathLike | None,
    resume: PathLike | None,
    adapting: bool = True,
) -> Request:
    if resume is not None:
        return _resumption(RunFolder(Path(resume)), {**given, "out": out, "config": config})
    options = resolve(given, Path(config) if config else None, ADAPT if adapting else SOURCE)
    if adapting:
        _check_adaptation(options)
    else:
        _check_source_training(options.config)
    name = "-".join(plugin.partition(":")[0] for plugin in options.config.plugin) or SOURCE
    return Request(options, RunFolder.unused(out, name), resuming=False)


def _resumption(folder: RunFolder, given: Mapping[str, Any]) -> Request:
    if not folder.config.is_file():
        raise InputError(f"{folder.path} holds no run to resume: it has no {folder.config.name}.")
    adapting = bool(tomllib.loads(read_text(folder.config)).get("plugin"))
    stage = ADAPT if adapting else SOURCE
    saved = resolve({}, folder.config, stage)
    kept = {name: value for name, value in given.items() if name not in ("out", "config")}
    options = resolve(kept, folder.config, stage)
    same = options.config.model_copy(update={"device": saved.config.device}) == saved.config
    if given["out"] or given["config"] or not same or options.asked != saved.asked:
        raise InputError(
            "a resumed run keeps its options, apart from --device. To change any, start a new "
            f"run with --config {folder.config}."
        )
    return Request(options, folder, resuming=True)


def _check_adaptation(options: Options) -> None:
    config = options.config
    checkpoints, sources = len(config.checkpoint), len(config.source)
    if not config.is_demo:
        if not config.target:
            raise InputError("there is nothing to adapt to. Add --target PATH, with your images.")
        if not (checkpoints or sources or config.source_predictions):
            raise InputError(
                "there is no model to adapt. Add --checkpoint MODEL, or --source PATH to train one."
            )
    if config.source_predictions and (checkpoints or sources):
        raise InputError("--source-predictions stands in for --checkpoint and --source. Give one.")
    if checkpoints and sources and checkpoints != sources:
        raise InputError("give one --source for each --checkpoint, in the same order, or none.")
    if config.shots and config.labeled_target:
        raise InputError("--shots draws the labelled target images. Leave out --labeled-target.")
    has = {
        "source": sources or config.is_demo,
        "labeled_target": config.labeled_target or config.shots,
        "pixels": config.depth != "head",
        "open_set": config.open_set,
    }
    check_needs(options.selections, {name for name, given in has.items() if given})


def _check_source_training(config: Config) -> None:
    for name in _ADAPTATION_ONLY:
        if getattr(config, name):
            raise InputError(f"train-source takes no {name}. Use `sfda-engine run` to adapt.")
    if len(config.source) > 1 or not (config.source or config.is_demo):
        raise InputError("train-source takes one --source.")

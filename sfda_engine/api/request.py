"""The checks on a run that need no torch, so that a slip is refused at once."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from sfda_engine.api.options import Config, Options, resolve
from sfda_engine.errors import InputError
from sfda_engine.files import PathLike
from sfda_engine.hooks.marks import ADAPT, SOURCE
from sfda_engine.plugin.selection import check_needs
from sfda_engine.results.folder import RunFolder

_ADAPTATION_ONLY = (
    *("plugin", "checkpoint", "target", "labeled_target", "shots", "source_predictions"),
    *("open_set", "online", "guide", "class_descriptions", "verify", "embed_photos"),
)
_MAY_CHANGE_ON_RESUMING = {"device", "devices", "budget", "profile"}


@dataclass(frozen=True)
class Request:
    """A run that has passed the quick checks.

    Attributes:
        given: The options as they came.
        started: When the user asked, which is when `--budget` starts.
        scores_only: Keep the outputs for the target, and neither the model nor the report.
    """

    options: Options
    folder: RunFolder
    resuming: bool
    given: Mapping[str, Any]
    config_file: PathLike | None = None
    started: float = field(default_factory=time.time)
    scores_only: bool = False

    def again(self) -> Callable[[], Request]:
        """What makes this request in another process, which must load the plugins itself."""
        path, adapting = self.folder.path, bool(self.options.selections)
        out, resume = (None, path) if self.resuming else (path, None)
        arguments = self.given, out, self.config_file, resume, adapting
        return partial(_remade, arguments, self.started, self.scores_only)


def _remade(arguments: tuple, started: float, scores_only: bool) -> Request:
    return replace(request(*arguments), started=started, scores_only=scores_only)


def request(
    given: Mapping[str, Any],
    out: PathLike | None,
    config: PathLike | None,
    resume: PathLike | None,
    adapting: bool = True,
) -> Request:
    if resume is not None:
        return _resumption(RunFolder(Path(resume)), given, moved=bool(out or config))
    options = resolve(given, Path(config) if config else None, ADAPT if adapting else SOURCE)
    if adapting:
        _check_adaptation(options)
    else:
        _check_source_training(options.config)
    name = "-".join(dict.fromkeys(each.family for each in options.selections)) or SOURCE
    return Request(options, RunFolder.unused(out, name), False, given, config)


def _resumption(folder: RunFolder, given: Mapping[str, Any], moved: bool) -> Request:
    if not folder.config.is_file():
        raise InputError(f"{folder.path} holds no run to resume: it has no {folder.config.name}.")
    folder.check_resumable()
    stage = ADAPT if folder.read_config().get("plugin") else SOURCE
    saved, options = (resolve(flags, folder.config, stage) for flags in ({}, given))
    then, now = (
        each.config.model_dump(exclude=_MAY_CHANGE_ON_RESUMING) for each in (saved, options)
    )
    if moved or now != then or options.asked != saved.asked:
        raise InputError(
            "a resumed run keeps its options, apart from --device, --devices and --budget. To "
            f"change any, start a new run with --config {folder.config}."
        )
    return Request(options, folder, True, given)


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
    if config.verify and checkpoints != 1:
        raise InputError("--verify checks one --checkpoint against its owner's probabilities.")
    if config.online and (config.budget or config.open_set or config.source_predictions):
        raise InputError(
            "--online sees every image once, and none ahead, so it cannot run with --budget, "
            "--open-set or --source-predictions."
        )
    if config.class_descriptions and not config.guide:
        raise InputError("--class-descriptions is read by a guide. Add --guide, with a text tower.")
    if config.embed_photos and not config.report:
        raise InputError("--embed-photos is for the report, which --no-report leaves out.")
    if config.shots and config.labeled_target:
        raise InputError("--shots draws the labelled target images. Leave out --labeled-target.")
    if config.open_set and config.class_prior not in ("auto", "uniform"):
        raise InputError("a --class-prior file cannot cover the new classes of --open-set.")
    has = {
        "source": sources or config.is_demo,
        "labeled_target": config.labeled_target or config.shots,
        "pixels": config.depth != "head",
        "open_set": config.open_set,
        "guide": config.guide,
        "class_descriptions": config.class_descriptions,
    }
    check_needs(options.selections, {name for name, given in has.items() if given})


def _check_source_training(config: Config) -> None:
    for name in _ADAPTATION_ONLY:
        if getattr(config, name):
            raise InputError(f"train-source takes no {name}. Use `sfda-engine run` to adapt.")
    if config.guard == "off":
        raise InputError("train-source has no guard to turn off. Use `sfda-engine run` to adapt.")
    if len(config.source) > 1 or not (config.source or config.is_demo):
        raise InputError("train-source takes one --source.")

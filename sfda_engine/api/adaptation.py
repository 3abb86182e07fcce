"""`adapt` and `train_source`: from options to a finished run folder."""

import os
import time
from itertools import zip_longest
from typing import Any

from sfda_engine.api.job import Job, check_alike
from sfda_engine.api.options import CONFIG_VERSION, Options
from sfda_engine.api.request import Request, request
from sfda_engine.errors import InputError
from sfda_engine.model.network import Model
from sfda_engine.plugin.selection import needs
from sfda_engine.progress import Reporter
from sfda_engine.results.conclusion import conclude
from sfda_engine.results.folder import RunFolder
from sfda_engine.results.recorder import merge
from sfda_engine.results.summary import Result
from sfda_engine.results.tables import show_result
from sfda_engine.training.sampling import own_randomness

PathLike = str | os.PathLike[str]


def adapt(
    checkpoint: Any = None,
    target: Any = None,
    *,
    out: PathLike | None = None,
    config: PathLike | None = None,
    resume: PathLike | None = None,
    quiet: bool = False,
    **options: Any,
) -> Result:
    """Adapt a model to the target's images, and leave the run in the folder `out`.

    It takes the options of `sfda-engine run`, with underscores for dashes. `checkpoint` may also
    be an `nn.Module`, which is left unchanged, and any set of images a `Dataset`. `set` is a
    dict, such as `{"adapt.epochs": 5}`.

    Raises:
        InputError: Before any training, if the options or files cannot be used.
    """
    given = {"checkpoint": checkpoint, "target": target, **options}
    return execute(request(given, out, config, resume), Reporter(quiet))


def train_source(
    source: Any = None,
    *,
    out: PathLike | None = None,
    config: PathLike | None = None,
    resume: PathLike | None = None,
    quiet: bool = False,
    **options: Any,
) -> Result:
    """Train a classifier on labelled images. It takes the options of `sfda-engine train-source`."""
    given = {"source": source, **options}
    return execute(request(given, out, config, resume, adapting=False), Reporter(quiet))


def execute(asked: Request, reporter: Reporter) -> Result:
    folder, options = asked.folder, asked.options
    if folder.is_finished:
        reporter.say(f"{folder.path} is already finished.")
        result = Result.load(folder.path)
    else:
        with own_randomness():
            result = _run(options, folder, asked.resuming, reporter)
    show_result(result, reporter)
    return result


def _run(options: Options, folder: RunFolder, resuming: bool, reporter: Reporter) -> Result:
    started = time.perf_counter()
    config = options.config
    if config.is_demo:
        reporter.say(
            "No data was given, so this is the built-in demo: from printed digits, drawn just "
            "now, to real handwritten ones."
        )
    sources = config.source
    if config.checkpoint and sources and not needs(options.selections, "source"):
        reporter.say("The checkpoint is trained and no plugin needs --source, so it is not read.")
        sources = []
    pairs = list(zip_longest(config.checkpoint, sources)) or [(None, None)]
    jobs = [Job(options, checkpoint, source, reporter) for checkpoint, source in pairs]
    check_alike(jobs)
    for job in jobs:
        job.show_plan()
    # The members' recipes follow their own sources' sizes, so an ensemble pins none.
    resolved = jobs[0].resolved() if len(jobs) == 1 else config.model_dump() | options.asked
    if not resuming:
        folder.create({"format_version": CONFIG_VERSION, **resolved})
    planned = time.perf_counter()
    with folder.locked():
        try:
            loaded = [job.load() for job in jobs]
        except InputError:
            if not resuming:
                folder.abandon()
            raise
        folder.check_inputs([each.fingerprints() for each in loaded])
        seconds = {"setup": planned - started, "read": time.perf_counter() - planned}

        places = [folder] if len(jobs) == 1 else [folder.member(i) for i in range(len(jobs))]
        found = [
            job.train(data, place) for job, data, place in zip(jobs, loaded, places, strict=True)
        ]
        model, skipped = jobs[0].model, [entry for each in loaded for entry in each.skipped]
        if len(jobs) > 1:
            for job, data, place, findings in zip(jobs, loaded, places, found, strict=True):
                conclude(place, job.model, findings, data.scored, data.skipped, {}, config.open_set)
            networks = [job.model.networks[0] for job in jobs]
            model = Model(networks, model.classes, model.preprocessing)
            skipped = [entry for i, entry in enumerate(skipped) if entry not in skipped[:i]]
        result = conclude(
            folder, model, merge(found), loaded[0].scored, skipped, seconds, config.open_set
        )
        folder.tidy()
    return result

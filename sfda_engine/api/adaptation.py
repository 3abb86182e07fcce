"""`adapt` and `train_source`: from options to a finished run folder."""

import math
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import zip_longest
from typing import Any

from sfda_engine import ranks
from sfda_engine.api.commands import suggest_command
from sfda_engine.api.job import Job, check_alike
from sfda_engine.api.options import Options, as_config
from sfda_engine.api.processes import in_processes
from sfda_engine.api.request import Request, request
from sfda_engine.errors import InputError, TrainingError, first_line, is_out_of_memory
from sfda_engine.files import PathLike
from sfda_engine.heap import reusing_memory
from sfda_engine.model.network import Model
from sfda_engine.plugin.selection import needs
from sfda_engine.progress import Reporter
from sfda_engine.results.conclusion import Conclusion
from sfda_engine.results.recorder import Findings, merge
from sfda_engine.results.summary import Result
from sfda_engine.results.tables import show_result
from sfda_engine.training.sampling import own_randomness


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
    folder, config = asked.folder, asked.options.config
    if asked.resuming and folder.is_finished:
        reporter.say(f"{folder.path} is already finished.")
        result = Result.load(folder.path)
    elif config.devices > 1 and "WORLD_SIZE" not in os.environ:
        in_processes(config.devices, config.device, _as_rank, asked.again(), reporter.quiet)
        result = Result.load(folder.path)
    else:
        with ranks.joined(config.device), own_randomness():
            reporter = reporter if ranks.leads() else Reporter(quiet=True)
            result = _run(asked, reporter)
    show_result(result, reporter)
    if result.images and not result.labeled_images:
        reporter.conclude(f"A few labels would gain more: {suggest_command(config, folder)}")
    return result


@contextmanager
def _explaining_memory() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise TrainingError(
            f"out of memory ({first_line(error).partition('. Of ')[0]}). Lower --batch-size, or "
            "train less of the network with --depth 1 or --depth head."
        ) from None


def _as_rank(asked: Callable[[], Request], quiet: bool) -> None:
    _run(asked(), Reporter(quiet or not ranks.leads()))


@_explaining_memory()
def _run(asked: Request, reporter: Reporter) -> Result:
    options, config, started = asked.options, asked.options.config, time.perf_counter()
    # This also holds the leader back until every process has seen that the folder is unused.
    folder = replace(ranks.from_leader(asked.folder), writes=ranks.leads())
    jobs = _jobs(options, reporter)
    # The members' recipes follow their own sources' sizes, so an ensemble pins none.
    resolved = (
        jobs[0].resolved() if len(jobs) == 1 else as_config(config.model_dump(), options.asked)
    )
    planned = time.perf_counter()
    with folder.locked(), reusing_memory(jobs[0].runtime.device.type):
        if not asked.resuming:
            folder.create(resolved)
        try:
            loaded = [job.load() for job in jobs]
            folder.check_inputs([each.fingerprints() for each in loaded])
            seconds = {"setup": planned - started, "read": time.perf_counter() - planned}
            places = [folder] if len(jobs) == 1 else [folder.member(i) for i in range(len(jobs))]
            found: list[Findings] = []
            for job, data, place in zip(jobs, loaded, places, strict=True):
                left = asked.started + (config.budget or math.inf) - time.time()
                found.append(job.train(data, place, time.time() + left / (len(jobs) - len(found))))
        except InputError:
            # Let the corrected command use the same --out, unless a trained model would be lost.
            if not asked.resuming and not any(folder.path.rglob(folder.source_model.name)):
                folder.abandon()
            raise
        result = None
        if folder.writes:
            ending = Conclusion(
                config.open_set, config.guide, config.report, config.embed_photos, asked.scores_only
            )
            model, skipped = jobs[0].model, [entry for each in loaded for entry in each.skipped]
            if len(jobs) > 1:
                for job, data, place, own in zip(jobs, loaded, places, found, strict=True):
                    ending.write(place, job.model, own, data.scored, data.skipped, {})
                networks = [job.model.networks[0] for job in jobs]
                model = Model(networks, model.classes, model.preprocessing)
                skipped = list({tuple(entry.values()): entry for entry in skipped}.values())
            result = ending.write(folder, model, merge(found), loaded[0].scored, skipped, seconds)
            folder.tidy()
    result = ranks.from_leader(result)
    assert result is not None
    return result


def _jobs(options: Options, reporter: Reporter) -> list[Job]:
    """One for each source model."""
    config, sources = options.config, options.config.source
    if config.is_demo:
        reporter.say(
            "No data was given, so this is the built-in demo: from printed digits, drawn just "
            "now, to real handwritten ones."
        )
    learnt: list[str] = []
    if config.checkpoint and sources and not needs(options.selections, "source"):
        learnt, sources = list(sources) if config.eval else [], []
        use = "only keeps its images out of the scores" if learnt else "is not read"
        reporter.say(f"The checkpoint is trained and no plugin needs --source, so it {use}.")
    pairs = list(zip_longest(config.checkpoint, sources)) or [(None, None)]
    jobs = [Job(options, checkpoint, source, reporter, learnt) for checkpoint, source in pairs]
    check_alike(jobs)
    for job in jobs:
        job.announce()
    return jobs

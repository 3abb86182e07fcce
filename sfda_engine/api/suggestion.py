"""`suggest`: the target's images that are most worth labelling."""

import io
import zlib
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from sfda_engine.api.commands import run_command
from sfda_engine.api.inference import opened_model, read_paths
from sfda_engine.api.options import Options, resolve
from sfda_engine.api.run_data import list_sets, with_white_levels
from sfda_engine.api.verification import verify
from sfda_engine.data.classes import NO_LABEL, match_labels
from sfda_engine.data.decoding import viewable
from sfda_engine.data.image_cache import Domain, ImageCache
from sfda_engine.data.images import Images
from sfda_engine.errors import InputError, some
from sfda_engine.files import Output, PathLike, write_atomically
from sfda_engine.functional import graph_rows, worth_labelling
from sfda_engine.heap import reusing_memory
from sfda_engine.hooks.marks import SOURCE
from sfda_engine.model.network import Model, combine
from sfda_engine.model.runtime import Runtime
from sfda_engine.progress import Reporter
from sfda_engine.results import photos
from sfda_engine.results.suggestions import SHORTLIST, Suggestions, labelling_page
from sfda_engine.training.sampling import own_randomness, seed_everything

MOST_SUGGESTIONS = 2000
"""An afternoon's labelling. Past that, a new round chooses better, from what was answered."""
_EMBEDDED_SIDE = 640


def suggest(
    checkpoint: Any,
    target: Any,
    *,
    count: int = 10,
    labeled_target: Any = None,
    out: PathLike | None = None,
    overwrite: bool = False,
    embed_photos: bool = False,
    quiet: bool = False,
    **options: Any,
) -> Suggestions:
    """Choose the `count` images most worth labelling, given those in `labeled_target`.

    They go to the CSV file `out` if it is given, with a page for labelling beside it. `options`
    are those of `adapt` for the model and its images, `seed` and `device`.
    """
    if not 1 <= count <= MOST_SUGGESTIONS:
        raise InputError(f"--count must be from 1 to {MOST_SUGGESTIONS:,}, not {count}.")
    given = {"checkpoint": checkpoint, "target": target, "labeled_target": labeled_target}
    resolved, reporter = resolve(given | options, None, SOURCE), Reporter(quiet)
    config = resolved.config
    if len(config.checkpoint) != 1 or not config.target:
        raise InputError("suggest takes one --checkpoint, and the images as --target.")
    listed = list_sets(resolved, None)
    outputs = None if out is None else _outputs(Path(out).expanduser(), overwrite, resolved, listed)

    for_run = ("data_root", "seed", "device", "verify", "flip")
    for_model = {name: value for name, value in options.items() if name not in for_run}
    model = opened_model(resolved.value(config.checkpoint[0]), for_model, reporter)
    sets, model.preprocessing = with_white_levels(listed, model.preprocessing)
    if config.verify:
        reporter.say(verify(model, Path(config.verify), list(sets.values()), config.data_root))
    with own_randomness():
        seed_everything(config.seed, "suggest")
        rows, probabilities = _chosen(model, sets, count, config.device, reporter)
    if len(rows) < count:
        reporter.say(f"Only {len(rows)} distinct images are left to ask about.", "yellow")

    images = sets["target"]
    shortlists = probabilities.topk(min(SHORTLIST, len(model.classes))).indices.tolist()
    in_files = images.has_a_file_each
    found = Suggestions(
        [str(images.files[row].absolute()) if in_files else images.names[row] for row in rows],
        rows,
        [model.classes[each[0]] for each in shortlists],
    )
    if outputs:
        table, page = outputs
        found = replace(found, page=page.path)
        if not in_files:
            found = replace(found, paths=_saved_as_files(images, rows, table.path))
        addresses = [_address(images, row, page.path, embed_photos) for row in rows]
        table.write(found.csv())
        page.write(labelling_page(found, addresses, shortlists, model.classes, table.path.name))
        reporter.conclude(f"Open {page.path} to label them, or fill in {table.path}. Then:")
        reporter.conclude(run_command(config, table.path))
    return found


def _outputs(
    path: Path, overwrite: bool, options: Options, listed: dict[str, list[Images]]
) -> tuple[Output, Output]:
    if path.suffix.lower() != ".csv":
        raise InputError(f"--out is a CSV file, so its name must end in .csv, unlike {path}.")
    config = options.config
    named = [*config.checkpoint, *config.target, *config.labeled_target]
    files = [file for sets in listed.values() for images in sets for file in images.files]
    inputs = [*read_paths([*named, config.classes, config.verify]), *files]
    return Output(path, overwrite, inputs), Output(path.with_suffix(".html"), overwrite, inputs)


@torch.no_grad()
def _chosen(
    model: Model, sets: dict[str, Images], count: int, device: str, reporter: Reporter
) -> tuple[list[int], Tensor]:
    """Rows of the target's listing, and their (rows, classes) probabilities."""
    runtime = Runtime.choose(device, "float32", model.preprocessing)
    if runtime.note:
        reporter.say(runtime.note, "yellow")
    caches = {role: ImageCache(each, model.preprocessing, reporter) for role, each in sets.items()}
    answers = _answers(sets.get("labeled_target"), model.classes)
    features, logits = [], []
    with reusing_memory(runtime.device.type):
        for network in model.eval().networks:
            runtime.place(network)
            encoder = runtime.encoder(network)
            encoded = {role: cache.features(encoder) for role, cache in caches.items()}
            rows = {role: cache.readable_rows() for role, cache in caches.items()}
            target = Domain(caches["target"], rows["target"])
            rows["target"] = target.rows[target.sample(graph_rows(len(model.classes)))]
            # The target comes last, so that a labelled image stands for its copies.
            features.append(torch.cat([encoded[role][rows[role]] for role in reversed(rows)]))
            logits.append(network.classifier(network.neck(runtime.send(features[-1]))).cpu())
    if not combine(logits).isfinite().all():
        raise InputError("the model's outputs are not finite. Check --mean and --std.")
    answers = answers[rows["labeled_target"]] if len(answers) else answers
    chosen, probabilities = worth_labelling(torch.cat(features, 1), combine(logits), answers, count)
    if not len(chosen):
        raise InputError(f"every distinct image of {sets['target'].origin} has been asked about.")
    return rows["target"][chosen - len(answers)].tolist(), probabilities


def _answers(asked: Images | None, classes: list[str]) -> Tensor:
    """(n,) labels, and `NO_LABEL` for an image that was skipped."""
    if asked is None:
        return torch.empty(0, dtype=torch.long)
    labels = match_labels(asked, classes)
    if labels is None and (found := sorted({label for label in asked.labels if label})):
        raise InputError(
            f"{asked.origin} has the labels {some(found)}, and the model's classes are "
            f"{some(classes)}."
        )
    return torch.full((len(asked),), NO_LABEL) if labels is None else labels


def _saved_as_files(images: Images, rows: list[int], table: Path) -> list[str]:
    """A list of labels names files, which an npz file's images or a `Dataset`'s do not have."""
    folder, paths = table.absolute().with_name(f"{table.stem}-images"), []
    folder.mkdir(exist_ok=True)
    for row in rows:
        viewable(images, row).save(png := io.BytesIO(), "PNG")
        # Named by its content, so that it never replaces an image that an older list names.
        paths.append(folder / f"{row}-{zlib.crc32(png.getvalue()):08x}.png")
        write_atomically(paths[-1], png.getvalue())
    return list(map(str, paths))


def _address(images: Images, row: int, page: Path, embed: bool) -> str | None:
    if embed or not photos.shows_in_browsers(images, row):
        return photos.embedded(images, row, _EMBEDDED_SIDE)
    return photos.linked(images, row, page)

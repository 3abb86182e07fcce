"""Finding a suite's data on disk, and the tasks that it allows."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import permutations
from pathlib import Path

import numpy as np

from sfda_engine.benchmarking.suites import Suite
from sfda_engine.data.classes import classes_of
from sfda_engine.data.sources import open_images
from sfda_engine.errors import InputError, some, unknown
from sfda_engine.files import replacing
from sfda_engine.progress import Reporter


@dataclass(frozen=True)
class Split:
    """A domain's images. Without a `test` set, a target is scored on what it adapts to."""

    name: str
    train: Path
    test: Path | None = None


@dataclass(frozen=True)
class Task:
    source: Split
    target: Split

    @property
    def name(self) -> str:
        return f"{self.source.name}→{self.target.name}"


@dataclass(frozen=True)
class Tasks:
    """`official` says whether every domain has its official size, and `whole`, if no task lacks."""

    tasks: list[Task]
    classes: list[str]
    official: bool
    whole: bool


def find_tasks(suite: Suite, data: Path, wanted: Sequence[str], reporter: Reporter) -> Tasks:
    if suite.layout == "npz":
        data.mkdir(parents=True, exist_ok=True)
    if not data.is_dir():
        raise InputError(f"there is no folder {data}. {_advice(suite)}")
    folders = {path.name: path for path in sorted(data.iterdir()) if path.is_dir()}
    domains = suite.domains or {name: (name, 0) for name in folders if name[0] not in "._"}
    every = [
        pair
        for pair in permutations(domains, 2)
        if not suite.tasks or "→".join(pair) in suite.tasks
    ]
    pairs = [_pair(text, every) for text in wanted] or every
    splits = {}
    for name in dict.fromkeys(name for pair in pairs for name in pair):
        try:
            splits[name] = _split(suite, name, domains[name][0], data, folders)
        except InputError as error:
            if wanted:
                raise InputError(f"{error} {_advice(suite)}") from None
            reporter.say(f"Leaving out the tasks of {domains[name][0]}: {error}", "yellow")
    tasks = [Task(splits[a], splits[b]) for a, b in pairs if a in splits and b in splits]
    if not tasks:
        raise InputError(f"{data} holds no two domains that make a task. {_advice(suite)}")

    classes: dict[str, None] = {}
    official = bool(suite.domains)
    for name, split in splits.items():
        sets = [open_images(path) for path in (split.train, split.test) if path]
        classes |= dict.fromkeys(label for each in sets for label in classes_of(each))
        count, (folder, expected) = sum(map(len, sets)), domains[name]
        if expected and count != expected:
            official = False
            reporter.say(
                f"{folder} has {count:,} images, and the official set {expected:,}. "
                "These scores cannot be compared with published ones.",
                "yellow",
            )
    return Tasks(tasks, list(classes), official, len(tasks) == len(every))


def _advice(suite: Suite) -> str:
    if not suite.domains:
        return "Give --data a folder with a sub-folder a domain, each with a sub-folder a class."
    folders = some((folder for folder, _ in suite.domains.values()), 6)
    return f"{suite.title} has the domains {folders}. Get it from {suite.where}."


def _pair(text: str, every: list[tuple[str, str]]) -> tuple[str, str]:
    known = {f"{source}:{target}": (source, target) for source, target in every}
    typed = re.sub("→|->", ":", text)
    if typed not in known:
        raise unknown("task", text, known)
    return known[typed]


def _split(suite: Suite, name: str, folder: str, data: Path, folders: dict[str, Path]) -> Split:
    if suite.layout == "folders":
        # Copies of these sets spell "Real World" in several ways.
        alike = {re.sub(r"[\s_-]", "", key).lower(): path for key, path in folders.items()}
        path = folders.get(folder) or alike.get(re.sub(r"[\s_-]", "", folder).lower())
        if path is None:
            raise InputError(f"there is no folder {data / folder}.")
        return Split(name, path)
    suffix = "npz" if suite.layout == "npz" else "txt"
    paths = {part: data / f"{folder}_{part}.{suffix}" for part in ("train", "test")}
    for part, path in paths.items():
        if not path.exists() and suite.layout == "npz":
            _download_digits(folder, part, path)
        if not path.exists():
            raise InputError(f"there is no file {path}.")
    return Split(name, paths["train"], paths["test"])


def _download_digits(name: str, part: str, path: Path) -> None:
    from torchvision import datasets

    which = {"split": part} if name == "svhn" else {"train": part == "train"}
    try:
        dataset = getattr(datasets, name.upper())(path.parent / "downloads", download=True, **which)
        labels = dataset.labels if name == "svhn" else dataset.targets
        with replacing(path) as file:
            np.savez(file, images=np.asarray(dataset.data), labels=np.asarray(labels))
    except (OSError, RuntimeError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"there is no {path}, and torchvision cannot get it ({cause}).") from None

"""Finding a suite's data on disk, and the tasks that it allows."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import permutations
from pathlib import Path

import numpy as np

from sfda_engine.benchmarking.states import State
from sfda_engine.benchmarking.suites import Suite
from sfda_engine.data.classes import classes_of
from sfda_engine.data.sources import open_images
from sfda_engine.errors import InputError, some, unknown
from sfda_engine.files import replacing
from sfda_engine.progress import Reporter

_Names = tuple[tuple[str, ...], str]
"""Those of a task's sources, and of its target."""


@dataclass(frozen=True)
class Split:
    """A domain's images. Without a `test` set, a target is scored on what it adapts to."""

    name: str
    train: Path
    test: Path | None = None
    state: State = field(default_factory=State)


@dataclass(frozen=True)
class Task:
    sources: tuple[Split, ...]
    target: Split

    @property
    def name(self) -> str:
        return f"{'+'.join(source.name for source in self.sources)}→{self.target.name}"


@dataclass(frozen=True)
class Tasks:
    """`official` says whether every domain has its official size, and `whole`, if no task lacks."""

    tasks: list[Task]
    classes: list[str]
    official: bool
    whole: bool


def find_tasks(
    suite: Suite, data: Path, wanted: Sequence[str], reporter: Reporter, pooled: bool = False
) -> Tasks:
    """With `pooled`, a task has every other domain as a source, unless `wanted` names fewer."""
    domains = _domains(suite, data)
    pairs = [x for x in permutations(domains, 2) if not suite.tasks or "→".join(x) in suite.tasks]
    every: list[_Names] = [((source,), target) for source, target in pairs]
    if pooled:
        every = [(tuple(other for other in domains if other != name), name) for name in domains]
    chosen = [_named(text, every, list(domains) * pooled) for text in wanted] or every
    names = dict.fromkeys(name for sources, target in chosen for name in (*sources, target))
    splits, classes, official = find_splits(suite, data, names, bool(wanted), reporter)
    tasks = [
        Task(present, splits[target])
        for sources, target in chosen
        if target in splits
        and len(present := tuple(splits[x] for x in sources if x in splits)) > pooled
    ]
    if not tasks:
        count = "three" if pooled else "two"
        raise InputError(f"{data} holds no {count} domains that make a task. {_advice(suite)}")
    return Tasks(tasks, classes, official, len(tasks) == len(every))


def find_splits(
    suite: Suite, data: Path, names: Iterable[str] | None, all_needed: bool, reporter: Reporter
) -> tuple[dict[str, Split], list[str], bool]:
    """Some domains or all, their classes, and whether each has its official size."""
    domains, splits = _domains(suite, data), {}
    classes: dict[str, None] = {}
    official = bool(suite.domains)
    for name in domains if names is None else names:
        folder, expected = domains[name]
        try:
            train, test = _places(suite, folder, data)
        except InputError as error:
            if all_needed:
                raise InputError(f"{error} {_advice(suite)}") from None
            reporter.say(f"Leaving out the tasks of {folder}: {error}", "yellow")
            continue
        sets = [open_images(path) for path in (train, test) if path]
        splits[name] = Split(name, train, test, State.of_images(sets))
        classes |= dict.fromkeys(label for each in sets for label in classes_of(each))
        if expected and (count := sum(map(len, sets))) != expected:
            official = False
            reporter.say(
                f"{folder} has {count:,} images, and the official set {expected:,}. "
                "These scores cannot be compared with published ones.",
                "yellow",
            )
    return splits, list(classes), official


def _domains(suite: Suite, data: Path) -> Mapping[str, tuple[str, int]]:
    if suite.layout == "npz":
        data.mkdir(parents=True, exist_ok=True)
    if not data.is_dir():
        raise InputError(f"there is no folder {data}. {_advice(suite)}")
    return suite.domains or {name: (name, 0) for name in _folders(data) if name[0] not in "._"}


def _folders(data: Path) -> dict[str, Path]:
    return {path.name: path for path in sorted(data.iterdir()) if path.is_dir()}


def _advice(suite: Suite) -> str:
    if not suite.domains:
        return "Give --data a folder with a sub-folder a domain, each with a sub-folder a class."
    folders = some((folder for folder, _ in suite.domains.values()), 6)
    return f"{suite.title} has the domains {folders}. Get it from {suite.where}."


def _named(text: str, every: list[_Names], poolable: list[str]) -> _Names:
    known = {f"{'+'.join(sources)}:{target}": (sources, target) for sources, target in every}
    typed = as_typed(text)
    joined, _, target = typed.rpartition(":")
    sources = tuple(joined.split("+"))
    if len({*sources, target} & {*poolable}) > len(sources) > 1:
        return sources, target
    if typed not in known:
        raise unknown("task", text, known)
    return known[typed]


def as_typed(task: str) -> str:
    return re.sub("→|->", ":", task)


def _places(suite: Suite, folder: str, data: Path) -> tuple[Path, Path | None]:
    if suite.layout == "folders":
        folders = _folders(data)
        # Copies of these sets spell "Real World" in several ways.
        alike = {re.sub(r"[\s_-]", "", key).lower(): path for key, path in folders.items()}
        path = folders.get(folder) or alike.get(re.sub(r"[\s_-]", "", folder).lower())
        if path is None:
            raise InputError(f"there is no folder {data / folder}.")
        return path, None
    suffix = "npz" if suite.layout == "npz" else "txt"
    paths = {part: data / f"{folder}_{part}.{suffix}" for part in ("train", "test")}
    for part, path in paths.items():
        if not path.exists() and suite.layout == "npz":
            _download_digits(folder, part, path)
        if not path.exists():
            raise InputError(f"there is no file {path}.")
    return paths["train"], paths["test"]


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

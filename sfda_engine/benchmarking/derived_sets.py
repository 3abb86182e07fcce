"""Sets that a benchmark makes of a domain: some of its images, or changed ones."""

import shutil
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from PIL import Image

from sfda_engine.benchmarking.locks import locked
from sfda_engine.benchmarking.rows import slug
from sfda_engine.benchmarking.tasks import Split, Task, Tasks
from sfda_engine.data.classes import match_labels
from sfda_engine.data.decoding import viewable
from sfda_engine.data.images import Images
from sfda_engine.data.sources import open_images
from sfda_engine.data.tables import as_csv
from sfda_engine.errors import InputError
from sfda_engine.files import write_atomically

Entry = tuple[Path | Image.Image, str]
"""An image, and its class or "" for none."""


@dataclass(frozen=True)
class Labelled:
    """A set, with each image's class or ""."""

    images: Images
    labels: list[str]

    @classmethod
    def open(cls, path: Path, classes: Sequence[str]) -> Labelled:
        images = open_images(path)
        found = match_labels(images, classes)
        positions = [-1] * len(images) if found is None else found.tolist()
        return cls(images, [classes[at] if at >= 0 else "" for at in positions])

    def entry(self, row: int) -> Entry:
        images = self.images
        picture = images.files[row].absolute() if images.has_a_file_each else viewable(images, row)
        return picture, self.labels[row]


def derived(out: Path, name: str, entries: Callable[[], Iterable[Entry]]) -> Path:
    """A list of `entries`, made once. Its `name` must change with all that they depend on."""
    folder = out / "sets" / slug(name)
    with locked(out, folder):
        if not (listing := folder / "images.csv").exists():
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(parents=True)
            rows = [("path", "label")]
            for number, (picture, label) in enumerate(entries()):
                if not isinstance(picture, Path):
                    picture.save(picture := folder / f"{number}.png", compress_level=1)
                rows.append((str(picture), label))
            write_atomically(listing, as_csv(rows))
    return listing


def check_shared(count: int, classes: Sequence[str]) -> None:
    if count >= len(classes):
        raise InputError(f"--shared-classes must be fewer than the data's {len(classes)} classes.")


def with_first_classes(found: Tasks, count: int, of_sources: bool, out: Path) -> Tasks:
    """An open set's sources lack the later classes, and a partial set's targets do."""
    kept = set(found.classes[:count])

    def listing(split: Split, part: str) -> Path | None:
        def entries() -> Iterable[Entry]:
            whole = Labelled.open(getattr(split, part), found.classes)
            return (whole.entry(row) for row, label in enumerate(whole.labels) if label in kept)

        name = f"{split.name}-{part}-{split.state.digest}"
        return getattr(split, part) and derived(out, name, entries)

    def reduced(split: Split) -> Split:
        return replace(split, **{part: listing(split, part) for part in ("train", "test")})  # type: ignore[arg-type]

    if of_sources:
        tasks = [Task(tuple(map(reduced, task.sources)), task.target) for task in found.tasks]
        return replace(found, tasks=tasks, classes=found.classes[:count])
    return replace(found, tasks=[Task(task.sources, reduced(task.target)) for task in found.tasks])

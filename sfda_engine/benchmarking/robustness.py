"""The robustness suite: each source meets the other domains and camera faults, in class mixes."""

import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from sfda_engine.benchmarking import stresses
from sfda_engine.benchmarking.derived_sets import Entry, Labelled, derived
from sfda_engine.benchmarking.stresses import FAULTS, MIXES
from sfda_engine.benchmarking.study import Study
from sfda_engine.benchmarking.tasks import Split, Task, Tasks, as_typed, find_splits
from sfda_engine.data.decoding import viewable
from sfda_engine.errors import InputError, unknown
from sfda_engine.progress import Reporter

_MOST_ADAPTED, _MOST_SCORED = 500, 400
"""A small site's images, and enough to see a loss of three points."""
_USUAL_SIDE = 224

Case = tuple[str, str, str]
"""A source, a shift and a mix."""


@dataclass(frozen=True)
class Cases:
    """Found and checked, but with no image written yet."""

    cases: list[Case]
    splits: dict[str, Split]
    classes: list[str]
    side: int

    @classmethod
    def find(cls, study: Study, wanted: Sequence[str], reporter: Reporter) -> Cases:
        """A shift gets the even mix and two others in turn, unless `wanted` names one."""
        splits, classes, _ = find_splits(study.kind, study.data, None, True, reporter)
        if not splits:
            raise InputError(f"{study.data} must hold a sub-folder a domain.")
        for name in splits.keys() & FAULTS:
            raise InputError(f"{name} is the name of a camera fault. Rename that domain.")
        shifts = [(a, b) for a in splits for b in (*splits, *FAULTS) if a != b]
        known: dict[str, list[Case]] = {}
        for turn, (source, shift) in enumerate(shifts):
            others = [MIXES[1:][(turn + k) % 6] for k in (0, 3)]
            known[f"{source}:{shift}"] = usual = [(source, shift, x) for x in (MIXES[0], *others)]
            known[source] = known.get(source, []) + usual
            known |= {f"{source}:{shift}:{mix}": [(source, shift, mix)] for mix in MIXES}
        for text in (text for text in wanted if as_typed(text) not in known):
            raise unknown("task", text, known)
        cases = dict.fromkeys(case for text in wanted or splits for case in known[as_typed(text)])
        side = str(study.options.get("image_size"))
        return cls(list(cases), splits, classes, int(side) if side.isdecimal() else _USUAL_SIDE)

    def tasks(self, out: Path) -> Tasks:
        """Half of a source trains its model. The other half meets the faults."""
        tasks = []
        for source, shift, mix in self.cases:
            home, site = self.splits[source], self.splits[source if shift in FAULTS else shift]
            trained = derived(out, f"{source}-{home.state.digest}", partial(self._half, home))
            name = f"{site.name}-{shift}-{site.state.digest}"
            pool, test = (
                derived(out, f"{name}-{part}", partial(self._shifted, site, shift, part))
                for part in ("pool", "test")
            )
            mixed = derived(
                out, f"{name}-{mix}", partial(self._mixed, pool, (site.name, shift, mix))
            )
            target = Split(f"{shift} {mix}", mixed, test, site.state)
            tasks.append(Task((Split(source, trained, None, home.state),), target))
        return Tasks(tasks, self.classes, official=False, whole=False)

    def _shuffled(self, split: Split) -> tuple[Labelled, list[int]]:
        whole = Labelled.open(split.train, self.classes)
        order = _random(split.name).permutation(len(whole.labels)).tolist()
        return whole, [row for row in order if whole.labels[row]]

    def _half(self, split: Split) -> Iterable[Entry]:
        whole, rows = self._shuffled(split)
        return map(whole.entry, rows[: len(rows) // 2])

    def _shifted(self, split: Split, shift: str, part: str) -> Iterator[Entry]:
        whole, rows = self._shuffled(split)
        rows = rows[len(rows) // 2 :] if shift in FAULTS else rows
        cut, random = min(_MOST_ADAPTED, round(0.56 * len(rows))), _random(split.name, shift, part)
        for row in rows[:cut] if part == "pool" else rows[cut:][:_MOST_SCORED]:
            if shift not in FAULTS:
                yield whole.entry(row)
            elif image := self._small(whole, row):
                yield stresses.with_fault(image, shift, random), whole.labels[row]

    def _mixed(self, pool: Path, case: Case) -> Iterator[Entry]:
        whole, mix, random = Labelled.open(pool, self.classes), case[2], _random(*case)
        labels = np.array(list(map(self.classes.index, whole.labels)))
        rows = stresses.kept_in_mix(labels, len(self.classes), mix, random).nonzero()[0].tolist()
        for row in rows:
            if mix != "bursts":
                yield whole.entry(row)
            elif image := self._small(whole, row):
                yield from ((frame, whole.labels[row]) for frame in stresses.burst(image, random))
        for _ in range(len(rows) // 8 * (mix == "junk")):
            yield stresses.covered_lens(self.side, random), ""

    def _small(self, whole: Labelled, row: int) -> Image.Image | None:
        """At about the network's size, where a fault is not smoothed away. None if unreadable."""
        try:
            image = viewable(whole.images, row)
        except OSError, ValueError:
            return None
        image.thumbnail([self.side * max(image.size) // min(image.size)] * 2)  # type: ignore[arg-type]
        return image


def _random(*words: str) -> np.random.Generator:
    return np.random.default_rng(zlib.crc32(ascii(words).encode()))

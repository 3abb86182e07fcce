"""From `--plugin NAME:part,part` to the plugins of a run, refusing what cannot go together."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import combinations
from typing import Any

from sfda_engine.errors import InputError, some, unknown
from sfda_engine.plugin.discovery import find
from sfda_engine.plugin.manifest import Manifest, Need

PARTS = {
    "labels": "pseudo_labels",
    "partition": "partition_parameters",
    "update": "update_rule",
    "losses": "losses",
}


@dataclass(frozen=True)
class Selection:
    """One plugin of a run.

    Attributes:
        parts: The parts taken, or None for the whole plugin.
        typed: The `--plugin` value that brought it in.
        pinned: Settings given by the manifest that includes it.
    """

    name: str
    manifest: Manifest
    parts: tuple[str, ...] | None = None
    typed: str = ""
    pinned: Mapping[str, Any] = field(default_factory=dict)

    def takes(self, part: str) -> bool:
        return self.parts is None or part in self.parts


def select(choices: Sequence[str]) -> list[Selection]:
    """The plugins that `choices` name, each followed by those that it includes."""
    selections: list[Selection] = []
    for typed in choices:
        name, colon, listed = typed.partition(":")
        parts = tuple(part.strip() for part in listed.split(",")) if colon else None
        for part in parts or ():
            if part not in PARTS:
                raise unknown("plugin part", part, PARTS)
        selections += _expand(Selection(name, find(name).load(), parts, typed), ())
    for first, second in combinations(selections, 2):
        if first.name == second.name:
            raise InputError(
                f"--plugin {first.typed} and --plugin {second.typed} clash: both bring "
                f"{first.name}. Name it once."
            )
    return selections


def _expand(selection: Selection, parents: tuple[str, ...]) -> Iterator[Selection]:
    if selection.name in parents:
        raise find(selection.name).broken("it includes itself")
    yield selection
    for name, pinned in selection.manifest.includes.items():
        included = Selection(name, find(name).load(), selection.parts, selection.typed, pinned)
        yield from _expand(included, (*parents, selection.name))


def needs(selections: Sequence[Selection], need: Need) -> bool:
    return any(need in s.manifest.needs and s.takes("losses") for s in selections)


def check_needs(selections: Sequence[Selection], given: set[str]) -> None:
    """Refuse a run that lacks what a plugin needs, or gives what none would use.

    `given` holds those of `source`, `labeled_target`, `pixels` and `open_set` that the run has.
    """
    remedies = {
        "source": "the labelled source images, so it is not source-free. Add --source PATH",
        "labeled_target": "a few labelled target images. Add --labeled-target PATH or --shots N",
        "pixels": "pixels, and --depth head trains on cached features. Use --depth 1 or more",
    }
    for selection in selections:
        if not selection.takes("losses"):
            continue
        manifest = selection.manifest
        if lacking := [remedies[need] for need in manifest.needs if need not in given]:
            raise InputError(f"{selection.typed} needs {'. It also needs '.join(lacking)}.")
        if "open_set" in given and manifest.factory and "open_set" not in manifest.handles:
            raise InputError(
                f"{selection.typed} gives every image a known class, so it cannot run with "
                "--open-set. `sfda-engine list-plugins` shows the plugins that can."
            )
    used = {use for s in selections for use in (*s.manifest.needs, *s.manifest.handles)}
    if "labeled_target" in given and "labeled_target" not in used:
        raise InputError(
            f"{some(s.name for s in selections)} would not use labelled target images. "
            "`sfda-engine list-plugins` shows the plugins that do; to only score, use --eval."
        )

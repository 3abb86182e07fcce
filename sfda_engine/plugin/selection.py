"""From `--plugin NAME:part,part` to the plugins of a run, refusing what cannot go together."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations
from typing import Any

from sfda_engine.errors import InputError, some, unknown
from sfda_engine.plugin.discovery import Found, find, installed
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
        typed: The `--plugin` value that brought it in, and `family`, the name in that.
        pinned: Settings given by the manifest that includes it.
    """

    found: Found
    manifest: Manifest
    parts: tuple[str, ...] | None
    typed: str
    family: str
    pinned: Mapping[str, Any] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.found.name

    def takes(self, part: str) -> bool:
        return self.parts is None or part in self.parts


def split_choice(typed: str) -> tuple[str, tuple[str, ...] | None]:
    """The name or file, and the parts if any are named."""
    if typed.endswith(".py") or ":" not in typed:
        return typed, None
    name, _, listed = typed.rpartition(":")
    return name, tuple(part.strip() for part in listed.split(","))


def select(choices: Sequence[str]) -> list[Selection]:
    """The plugins that `choices` name, each with those that it includes."""
    selections: list[Selection] = []
    for typed in choices:
        name, parts = split_choice(typed)
        for part in parts or ():
            if part not in PARTS:
                raise unknown("plugin part", part, PARTS)
        found = find(name)
        selections += _expand(Selection(found, found.load(), parts, typed, found.name), ())
    for first, second in combinations(selections, 2):
        if first.name == second.name:
            raise InputError(
                f"--plugin {first.typed} and --plugin {second.typed} clash: both bring "
                f"{first.name}. Name it once."
            )
    return selections


def _expand(selection: Selection, parents: tuple[str, ...]) -> Iterator[Selection]:
    if selection.name in parents:
        raise selection.found.broken("it includes itself")
    includes = selection.manifest.includes
    for name in includes if selection.name in includes else [selection.name, *includes]:
        if name == selection.name:
            yield selection
        else:
            found = find(name)
            included = replace(selection, found=found, manifest=found.load(), pinned=includes[name])
            yield from _expand(included, (*parents, selection.name))


def needs(selections: Sequence[Selection], need: Need) -> bool:
    return any(need in s.manifest.needs and s.takes("losses") for s in selections)


def check_needs(selections: Sequence[Selection], given: set[str]) -> None:
    """Refuse a run that lacks what a plugin needs, or gives what none would use.

    `given` holds those of the manifests' `needs` and `handles` that the run has.
    """
    remedies = {
        "source": "the labelled source images, so it is not source-free. Add --source PATH",
        "labeled_target": "a few labelled target images. Add --labeled-target PATH or --shots N",
        "pixels": "pixels, and --depth head trains on cached features. Use --depth 1 or more",
        "guide": "a frozen outside encoder. Add --guide NAME, such as facebook/dinov2-small",
    }
    for selection in selections:
        manifest = selection.manifest
        needed = [
            n for n in manifest.needs if selection.takes("labels" if n == "guide" else "losses")
        ]
        if lacking := [remedies[need] for need in needed if need not in given]:
            raise InputError(f"{selection.typed} needs {'. It also needs '.join(lacking)}.")
        closed = (
            manifest.factory and selection.takes("losses") and "open_set" not in manifest.handles
        )
        if "open_set" in given and closed:
            raise InputError(
                f"{selection.typed} gives every image a known class, so it cannot run with "
                f"--open-set. Give --plugin one that can: {_methods_with('open_set')}."
            )
    used = {use for s in selections for use in (*s.manifest.needs, *s.manifest.handles)}
    inputs = {
        "labeled_target": "labelled target images (--eval only scores)",
        "guide": "a guide",
        "class_descriptions": "--class-descriptions",
    }
    for unused in (name for name in inputs if name in given - used):
        raise InputError(
            f"{some(dict.fromkeys(s.typed for s in selections))} would not use {inputs[unused]}. "
            f"Give --plugin one that does: {_methods_with(unused)}."
        )


def _methods_with(ability: str) -> str:
    names = []
    for name in installed():
        with contextlib.suppress(InputError):
            manifests = [selection.manifest for selection in select([name])]
            able = [ability in (*each.needs, *each.handles) for each in manifests if each.factory]
            if any(each.terms for each in manifests) and (all if ability == "open_set" else any)(
                able
            ):
                names.append(name)
    return some(names, 10)

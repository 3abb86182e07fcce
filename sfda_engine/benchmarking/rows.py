"""A table's rows: each method, with each combination of its swept settings and of outside help."""

import hashlib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any

from sfda_engine.api.options import resolve
from sfda_engine.api.presets import PRESETS
from sfda_engine.api.recipe import RunRecipe, rehearsal
from sfda_engine.benchmarking.study import FOR_ROWS, RowSpec, Study, values_of
from sfda_engine.errors import InputError, unknown
from sfda_engine.files import read_text
from sfda_engine.hooks.marks import ADAPT, SOURCE
from sfda_engine.hooks.stage import Recipe
from sfda_engine.plugin.selection import Selection, check_needs, needs, select

_SIZES = {"source": 1000, "target": 1000, "labeled_target": 100}


@dataclass(frozen=True)
class Help:
    """What a row gets besides the unlabelled target. Each kind has its own part of the table."""

    guide: str | None = None
    class_descriptions: str | None = None
    labels: str | None = None
    shots: int | None = None

    @property
    def labelled(self) -> str | None:
        if self.shots:
            return f"{self.shots} target label{'s' * (self.shots > 1)} a class"
        return self.labels and f"{self.labels} of the target's images labelled"


@dataclass(frozen=True)
class Row:
    """All that it takes to run a row or to show it, as `benchmark.json` holds it.

    Attributes:
        own: Those of its `settings`, and the options, that were given to this row alone.
        options: Of `run`, for each of its cells.
        folder: Its cells' name, which changes with all that could change their scores.
        trains_source: Whether the method has a source model of its own kind.
        published: Its paper's figures, if it runs as in the paper.
    """

    method: str
    name: str | None
    help: Help
    settings: dict[str, Any]
    own: dict[str, Any]
    options: dict[str, Any]
    folder: str
    trains_source: bool
    needs_source: bool
    published: dict[str, float]

    def replaces(self, earlier: Row) -> bool:
        """A name stands for one row, and so does a plugin file that has been edited."""

        def identity(row: Row) -> object:
            described = sorted(map("{0[0]}={0[1]}".format, (row.settings | row.own).items()))
            return row.help, row.name or (row.method, described)

        return identity(self) == identity(earlier)


def titles(rows: Sequence[Row]) -> list[str]:
    """A row with no name shows the settings that tell it from others of its method."""

    def title(row: Row) -> str:
        alike = [x for x in rows if (x.method, x.help, x.name) == (row.method, row.help, None)]
        varied = {k for k, v in row.settings.items() if any(x.settings.get(k) != v for x in alike)}
        shown = {k: v for k, v in (row.settings | row.own).items() if k in varied or k in row.own}
        return row.name or " ".join([row.method, *(f"{k}={v}" for k, v in shown.items())])

    return list(map(title, rows))


def slug(name: str) -> str:
    return re.sub(r"[^\w.+=-]+", "_", name.replace("→", "-to-"))


def make_rows(study: Study) -> list[Row]:
    """Every row is checked here, so that a slip costs no training."""
    rows: list[Row] = []
    known, presets = {f"{ADAPT}.{key}" for key in Recipe.model_fields}, {*PRESETS}
    sweeps = {key: values for key, values in study.set.items() if key not in study.source_settings}
    for spec in study.method:
        selections = select(spec.method.split())
        presets |= (own_presets := {name for s in selections for name in s.manifest.presets})
        options = _options(spec, study, selections, own_presets)
        keys, trains_source = _planned(spec.method, options, {}, study)
        known |= keys
        swept = {key: values for key, values in sweeps.items() if key in keys}
        swept |= {key: values_of(value) for key, value in spec.set.items()}
        for values in product(*swept.values()):
            settings = dict(zip(swept, values, strict=True))
            _planned(spec.method, options, settings, study)
            varied = [f"{k}={v}" for k, v in settings.items() if len(swept[k]) > 1]
            own = {key: settings[key] for key in spec.set} | spec.options
            for help in _kinds_of_help(study, selections, options):
                plain = not (settings or own or help != Help())
                row = Row(
                    spec.method,
                    spec.name and " ".join([spec.name, *varied]),
                    *(help, settings, own, options),
                    _folder(spec, selections, help, settings),
                    trains_source,
                    needs(selections, "source"),
                    _published(spec.method, selections, study) if plain else {},
                )
                _add(row, rows)
    for key in sweeps.keys() - known:
        raise unknown("setting", key, known)
    for name in {*study.presets} - presets:
        raise unknown("preset", name, presets)
    given = {"guide": study.guide, "class_descriptions": study.class_descriptions}
    given |= {"labels": study.labels, "shots": study.options.get("shots")}
    for name in (n for n in given if given[n] and not any(getattr(r.help, n) for r in rows)):
        flag = name.replace("_", "-")
        raise InputError(f"no method here would use --{flag}. `list-plugins` shows those that do.")
    return rows


def _add(row: Row, rows: list[Row]) -> None:
    twin = next(filter(row.replaces, rows), None)
    if twin and twin.folder != row.folder:
        raise InputError(f"two rows are called {row.name}. Rename one.")
    rows += [] if twin else [row]


def _options(
    spec: RowSpec, study: Study, selections: Sequence[Selection], own_presets: set[str]
) -> dict[str, Any]:
    """The guard only watches, so that a row is the method's own last model, unless the method
    names the guard as a part of itself."""
    options = {key: value for key, value in study.options.items() if key in FOR_ROWS}
    guarded = any(s.manifest.defaults.get("guard") == "on" and not s.parts for s in selections)
    presets = [name for name in study.presets if name in {*PRESETS, *own_presets}]
    options |= {"guard": "on" if guarded else "off", **spec.options}
    return options | {"preset": presets + values_of(spec.options.get("preset", []))}


def _kinds_of_help(
    study: Study, selections: Sequence[Selection], options: Mapping[str, Any]
) -> Iterator[Help]:
    needed = {need for s in selections for need in s.manifest.needs}
    usable = needed | {ability for s in selections for ability in s.manifest.handles}
    guide = study.guide if "guide" in usable else None
    described = study.class_descriptions if "class_descriptions" in usable else None
    labelled = "labeled_target" in usable
    labels, shots = (x if labelled else None for x in (study.labels, study.options.get("shots")))
    has = {"source": True, "pixels": options.get("depth") != "head", "guide": guide}
    has |= {"labeled_target": labels or shots, "open_set": study.protocol == "open"}
    check_needs(selections, {name for name, given in has.items() if given})

    def choices(given: Any, need: str) -> list[Any]:
        return [None] * (not given or need not in needed) + [given] * bool(given)

    for helper, budget in product(choices(guide, "guide"), choices(labels, "labeled_target")):
        yield Help(helper, helper and described, budget, shots)  # type: ignore[arg-type]


def _planned(
    method: str, options: Mapping[str, Any], settings: Mapping[str, Any], study: Study
) -> tuple[set[str], bool]:
    """The settings that a method has on data of a usual size, and if it trains its own source."""
    given = {"plugin": method.split(), **options, "set": settings, "target": "any"}
    resolved = resolve(given, None, ADAPT)
    depth, recipe = resolved.config.depth, RunRecipe(resolved)
    setup = rehearsal(_SIZES, "all" if depth == "auto" else depth)
    setup = replace(setup, online=bool(study.online), trained=False)
    trains_source = (plan := recipe.plan(setup))[0].plugins != [SOURCE]
    if trains_source and study.checkpoint:
        raise InputError(
            f"{method} trains a source model with a head of its own, so from --checkpoint it "
            "would be another method. Give it a table without --checkpoint."
        )
    plan = plan if trains_source else recipe.plan(replace(setup, trained=True))
    return set(recipe.keys(plan)), trains_source


def _folder(
    spec: RowSpec, selections: Sequence[Selection], help: Help, settings: Mapping[str, Any]
) -> str:
    """A plugin file counts by its content, so that an edit is not answered from old cells."""
    files = [s.found.distribution for s in selections if s.found.distribution.endswith(".py")]
    pairs = {**settings, **spec.options, "labels": help.labels, "read": help.class_descriptions}
    described = sorted((key, str(value)) for key, value in pairs.items() if value is not None)
    identity = repr((spec.method, help.guide, described, [read_text(Path(f)) for f in files]))
    name = slug(" ".join(map(os.path.basename, spec.method.split())))
    return f"{name[:60]}-{hashlib.sha256(identity.encode()).hexdigest()[:8]}"


def _published(method: str, selections: Sequence[Selection], study: Study) -> dict[str, float]:
    whole = [s.manifest for s in selections if s.name == method and s.parts is None]
    figures = whole[0].published.get(study.kind.preset or "", {}) if whole else {}
    return dict(figures) if study.follows_the_papers else {}

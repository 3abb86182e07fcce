"""A table's rows: each method, with each combination of the swept settings that it has."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

from sfda_engine.api.options import assignments, resolve
from sfda_engine.api.recipe import RunRecipe, rehearsal
from sfda_engine.errors import InputError, unknown
from sfda_engine.hooks.marks import ADAPT, SOURCE
from sfda_engine.hooks.stage import Recipe
from sfda_engine.plugin.selection import Selection, check_needs

_SIZES = {"source": 1000, "target": 1000, "labeled_target": 100}


@dataclass(frozen=True)
class Row:
    """`swept` is the part of `settings` that varies among this method's rows."""

    method: str
    selections: list[Selection]
    guide: str | None
    settings: Mapping[str, Any]
    swept: Mapping[str, Any]

    @property
    def title(self) -> str:
        return " ".join([self.method, *(f"{key}={value}" for key, value in self.swept.items())])

    def uses(self, what: str) -> bool:
        return any(what in (*s.manifest.needs, *s.manifest.handles) for s in self.selections)


def split_settings(given: Any) -> tuple[dict[str, Any], dict[str, list[Any]]]:
    """Those of the source stage, and every value of each of the others."""
    values = {key: _values(value) for key, value in assignments(given or {}).items()}
    source = {key: values.pop(key) for key in list(values) if key.startswith(f"{SOURCE}.")}
    for key in (key for key, each in source.items() if len(each) > 1):
        raise InputError(f"{key} cannot be swept: every row starts from the same source models.")
    return {key: each[0] for key, each in source.items()}, values


def _values(value: Any) -> list[Any]:
    if isinstance(value, str):
        return list(dict.fromkeys(each.strip() for each in value.split(",")))
    return list(value) if isinstance(value, list | tuple) else [value]


def make_rows(
    methods: Sequence[str], sweeps: Mapping[str, list[Any]], options: Mapping[str, Any]
) -> list[Row]:
    """Every row is checked here, so that a slip costs no training."""
    guide, shots, depth = options.get("guide"), options.get("shots"), options.get("depth")
    rows: list[Row] = []
    known = {f"{ADAPT}.{key}" for key in Recipe.model_fields}
    for method in dict.fromkeys(" ".join(method.split()) for method in methods):
        selections, keys = _planned(method, depth, {})
        known |= set(keys)
        own = {key: values for key, values in sweeps.items() if key in keys}
        plain = Row(method, selections, None, {}, {})
        has = {"source", *["pixels"] * (depth != "head")}
        has |= {"labeled_target"} if shots and plain.uses("labeled_target") else set()
        has |= {"guide"} if guide and plain.uses("guide") else set()
        check_needs(selections, has)
        must_guide = any("guide" in selection.manifest.needs for selection in selections)
        for helper in [None] * (not must_guide) + [guide] * ("guide" in has):
            for values in product(*own.values()):
                settings = dict(zip(own, values, strict=True))
                _planned(method, depth, settings)
                swept = {key: value for key, value in settings.items() if len(own[key]) > 1}
                rows.append(Row(method, selections, helper, settings, swept))
    for key in sweeps.keys() - known:
        raise unknown("setting", key, known)
    if guide and not any(row.guide for row in rows):
        raise InputError("no method here would use --guide. `list-plugins` shows those that do.")
    return rows


def _planned(
    method: str, depth: Any, settings: Mapping[str, Any]
) -> tuple[list[Selection], list[str]]:
    """A method's plugins, and the settings that it has on data of a usual size."""
    given = {"plugin": method.split(), "depth": depth, "set": settings, "target": "any"}
    options = resolve(given, None, ADAPT)
    deepest = "all" if options.config.depth == "auto" else options.config.depth
    setup = rehearsal(_SIZES, deepest)
    recipe = RunRecipe(options)
    return options.selections, recipe.keys(recipe.plan(setup))

"""Putting the plugins' stages in order, with the user's changes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from sfda_engine.errors import InputError, some
from sfda_engine.hookspecs import ADAPT, SOURCE
from sfda_engine.plugin.composition import Composition
from sfda_engine.plugin.selection import needs
from sfda_engine.settings import validated
from sfda_engine.training.stage import Recipe, Setup, Stage


@dataclass
class Planned:
    """A stage, and the plugins that take part in it."""

    stage: Stage
    plugins: list[str]


def plan_stages(
    composition: Composition,
    setup: Setup,
    changes: Mapping[str, Mapping[str, Any]],
    from_adapt: Callable[[str], Mapping[str, Any]],
) -> list[Planned]:
    """`source` first, then the rest in command-line order around the shared `adapt` stage."""
    offers = _offers(composition, setup)
    sources = [Planned(s, [name]) for name, stages in offers.items() for s in stages]
    plan = [] if setup.trained else [p for p in sources if p.stage.name == SOURCE][:1]
    before: list[Planned] = []
    after: list[Planned] = []
    sharing: dict[str, Stage | None] = {}
    guests: dict[str, Stage | None] = {}
    for selection in composition.selections:
        name, stages = selection.name, offers.get(selection.name)
        own = next((stage for stage in stages or () if stage.name == ADAPT), None)
        if stages is None or selection.parts is not None:
            guests[name] = own if selection.takes("losses") else None
            continue
        passed_adapt = own is None and bool(sharing)
        for stage in stages:
            if stage is own:
                sharing[name], passed_adapt = own, True
            elif stage.name != SOURCE:
                (after if passed_adapt else before).append(Planned(stage, [name]))
    shared = (
        [_shared_stage({**sharing, **guests}, bool(sharing), setup)] if sharing or guests else []
    )
    if shared and not composition.in_stage(ADAPT, shared[0].plugins)["losses"]:
        raise InputError(
            f"{some(shared[0].plugins)} gives no loss, so nothing would learn. Add a plugin that "
            "does: `sfda-engine list-plugins` shows them."
        )
    plan += before + shared + after
    for planned in plan:
        name = planned.stage.name
        if owners := [p.plugins[0] for p in plan if p.stage.name == name and p is not planned]:
            raise InputError(f"{planned.plugins[0]} and {owners[0]} clash: both add stage {name}.")
        own_changes = changes.get(name, {})
        if planned.stage.shared and shared:
            _join(planned, shared[0])
            own_changes = {**own_changes, **from_adapt(name)}
        planned.stage = _settled(planned.stage, setup, own_changes)
    for planned in (planned for planned in plan if planned.stage.depth == "head"):
        taking_part = [s for s in composition.selections if s.name in planned.plugins]
        for selection in (s for s in taking_part if needs([s], "pixels")):
            raise InputError(
                f"{planned.plugins[0]} and {selection.name} clash: {selection.name} needs pixels, "
                f"and stage {planned.stage.name} trains on cached features."
            )
    return plan


def _join(planned: Planned, adapt: Planned) -> None:
    owner, leader = planned.plugins[0], adapt.plugins[0]
    if owner != leader:
        raise InputError(
            f"{leader} and {owner} clash: {owner} decides where the others' losses are used, so "
            f"it must lead. Name it first: --plugin {owner} ..."
        )
    planned.plugins = adapt.plugins
    planned.stage = planned.stage.but(streams={**adapt.stage.streams, **planned.stage.streams})


def _offers(composition: Composition, setup: Setup) -> dict[str, list[Stage]]:
    offers: dict[str, list[Stage]] = {}
    for hook in composition.hooks("stages"):
        if hook.plugin == SOURCE and setup.trained:
            continue
        selection = next((s for s in composition.selections if s.name == hook.plugin), None)
        if selection and not selection.takes("losses") and selection.parts:
            continue
        stages = list(hook(setup=setup))
        if not all(isinstance(stage, Stage) for stage in stages):
            raise hook.fault("must return a list of Stage")
        whole = selection is None or selection.parts is None
        offers[hook.plugin] = [stage for stage in stages if whole or stage.name == ADAPT]
    return offers


def _shared_stage(offers: Mapping[str, Stage | None], has_leader: bool, setup: Setup) -> Planned:
    leader = next(iter(offers))
    stage = (offers[leader] if has_leader else None) or setup.adapt_stage()
    for name, offer in list(offers.items())[has_leader:]:
        if offer is None:
            continue
        if {phase.name for phase in offer.phases} - {phase.name for phase in stage.phases}:
            raise InputError(
                f"{leader} and {name} clash: {name} has phases of its own, so it must lead the "
                f"adapt stage. Name it first, and whole: --plugin {name} ..."
            )
        stage = stage.but(streams={**stage.streams, **{**offer.streams, **stage.streams}})
        if offer.passes and offer.passes > (stage.passes or 0):
            stage = stage.but(passes=offer.passes)
    return Planned(stage, list(offers))


def _settled(stage: Stage, setup: Setup, changes: Mapping[str, Any]) -> Stage:
    planned = {name: getattr(stage, name) for name in Recipe.model_fields}
    if stage.backbone_rate is None:
        planned["backbone_rate"] = 1.0 if setup.small_backbone else 0.1
    recipe = validated(Recipe, {**planned, **changes}, stage.name)
    return stage.but(**dict(recipe), depth=stage.depth or setup.depth)

"""Putting the plugins' stages in order, with the user's changes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, get_args

from torch import Tensor, nn

from sfda_engine.errors import InputError, some, unknown
from sfda_engine.functional.augmentation import Augment
from sfda_engine.hooks.marks import ADAPT, MAIN, SOURCE
from sfda_engine.hooks.setup import Setup
from sfda_engine.hooks.stage import Recipe, Stage
from sfda_engine.plugin.composition import HOOKS, Composition
from sfda_engine.plugin.selection import needs
from sfda_engine.settings import validated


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
    declared = _declared(composition, setup)
    offers = _offers(composition, declared)
    sources = [Planned(s, [name]) for name in offers for s in offers[name] if s.name == SOURCE]
    plan = [] if setup.trained else sources[:1]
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
    if shared and not any(
        h.name == "losses" for h in composition.in_stage(ADAPT, shared[0].plugins).all
    ):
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
        unchanged, planned.stage = planned.stage, _settled(planned.stage, setup, own_changes)
        _check_needs(composition, planned, unchanged)
        check_fit(planned.stage, own_augmentations(composition))
    _check_marks(composition, declared, plan)
    return plan


def own_augmentations(composition: Composition) -> dict[str, Callable[[Tensor], Tensor]]:
    found: dict[str, Callable[[Tensor], Tensor]] = {}
    for given, hook in composition["augmentations"]():
        if taken := given.keys() & {*found, *get_args(Augment)}:
            raise hook.fault(f"the name {min(taken)} is taken")
        found |= {name: hook.blamed()(function) for name, function in given.items()}
    return found


def check_fit(stage: Stage, own: Mapping[str, Any], network: nn.Module | None = None) -> None:
    """Refuse a stage that names an augmentation or a layer that it cannot have."""
    for name in (x for stream in stage.streams.values() for x in stream.augmentations("none")):
        if name not in (known := (*own, *get_args(Augment))):
            raise unknown("augmentation", name, known)
    for name in stage.feature_maps if network else ():
        assert network
        if name not in (layers := dict(network.named_modules())):
            raise unknown("layer", name, layers)
        if stage.on_features and name.startswith("backbone"):
            raise InputError(f"stage {stage.name} looks at {name}, and so needs pixels.")


def _check_needs(composition: Composition, planned: Planned, unchanged: Stage) -> None:
    stage, leader = planned.stage, planned.plugins[0]
    ruling = {
        hook.plugin
        for hook in composition.in_stage(stage.name, planned.plugins).all
        if hook.name == "update_rule" and not hook.wraps
    }
    for selection in (s for s in composition.selections if s.name in planned.plugins):
        name, followed = selection.name, selection.manifest.optimizers or (unchanged.optimizer,)
        if stage.on_features and needs([selection], "pixels"):
            raise InputError(
                f"{leader} and {name} clash: {name} needs pixels, and stage {stage.name} trains on "
                "cached features."
            )
        if name in ruling and stage.optimizer not in followed:
            raise InputError(
                f"{name}'s update rule replaces the optimiser, and cannot follow "
                f"{stage.optimizer}. Use --set {stage.name}.optimizer={' or '.join(followed)}."
            )


def _check_marks(
    composition: Composition, declared: Mapping[str, list[Stage]], plan: list[Planned]
) -> None:
    """Refuse a hook that `@during` puts where its plugin never is."""
    for hook in (hook for name in HOOKS for hook in composition.hooks(name)):
        stages = [
            *declared.get(hook.plugin, ()),
            *(p.stage for p in plan if hook.plugin in p.plugins),
        ]
        own = [stage for stage in stages if hook.stage in (None, stage.name)]
        phases = {MAIN, *(phase.name for stage in own for phase in stage.phases)}
        if hook.stage and not own:
            error = unknown("stage", hook.stage, {stage.name for stage in stages})
        elif hook.phase not in phases:
            error = unknown("phase", hook.phase, phases)
        else:
            continue
        raise InputError(f"plugin {hook.plugin}, hook {hook.name}: {error}")


def _join(planned: Planned, adapt: Planned) -> None:
    owner, leader = planned.plugins[0], adapt.plugins[0]
    if owner != leader:
        raise InputError(
            f"{leader} and {owner} clash: {owner} decides where the others' losses are used, so "
            f"it must lead. Name it first: --plugin {owner} ..."
        )
    planned.plugins = adapt.plugins
    taken = adapt.stage.model_dump(
        include={"teacher", "keep_teacher", "feature_maps"}, exclude_defaults=True
    )
    streams = {**adapt.stage.streams, **planned.stage.streams}
    planned.stage = planned.stage.but(streams=streams, **taken)


def _declared(composition: Composition, setup: Setup) -> dict[str, list[Stage]]:
    declared: dict[str, list[Stage]] = {}
    for stages, hook in composition["stages"](setup=setup):
        if not (isinstance(stages, Sequence) and all(isinstance(x, Stage) for x in stages)):
            raise hook.fault("must return a list of Stage")
        declared.setdefault(hook.plugin, []).extend(stages)
    return declared


def _offers(composition: Composition, declared: dict[str, list[Stage]]) -> dict[str, list[Stage]]:
    """Of a plugin that is taken in parts, only its share of `adapt`, and only with its losses."""
    offers = dict(declared)
    for selection in (s for s in composition.selections if s.parts and s.name in declared):
        offers[selection.name] = [x for x in declared[selection.name] if x.name == ADAPT]
        if not selection.takes("losses"):
            del offers[selection.name]
    return offers


def _shared_stage(offers: Mapping[str, Stage | None], has_leader: bool, setup: Setup) -> Planned:
    leader = next(iter(offers))
    stage = (offers[leader] if has_leader else None) or setup.adapt_stage()
    for name, offer in list(offers.items())[has_leader:]:
        if offer is None:
            continue
        new_phases = {x.name for x in offer.phases if x.repeats} - {x.name for x in stage.phases}
        other_views = any(
            stream.views not in (1, stage.streams.get(key, stream).views)
            for key, stream in offer.streams.items()
        )
        if new_phases or other_views:
            own = "phases" if new_phases else "views"
            raise InputError(
                f"{leader} and {name} clash: {name} has {own} of its own, so it must lead the "
                f"adapt stage. Name it first, and whole: --plugin {name} ..."
            )
        stage = stage.but(
            streams={**stage.streams, **{**offer.streams, **stage.streams}},
            teacher=offer.teacher if stage.teacher is None else stage.teacher,
            keep_teacher=stage.keep_teacher or offer.keep_teacher,
            feature_maps=tuple(dict.fromkeys((*stage.feature_maps, *offer.feature_maps))),
            passes=max(offer.passes or 0, stage.passes or 0) or None,
        )
    return Planned(stage, list(offers))


def _settled(stage: Stage, setup: Setup, changes: Mapping[str, Any]) -> Stage:
    planned = {name: getattr(stage, name) for name in Recipe.model_fields}
    if stage.backbone_rate is None:
        planned["backbone_rate"] = 1.0 if setup.small_backbone else 0.1
    recipe = validated(Recipe, {**planned, **changes}, stage.name)
    return stage.but(**dict(recipe), depth=stage.depth or setup.depth)

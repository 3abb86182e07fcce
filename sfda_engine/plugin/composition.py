"""A run's plugins, built and registered, with each hook routed to its stage and phase."""

import pkgutil
from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations
from typing import Any

import pluggy

from sfda_engine.errors import InputError, some, unknown
from sfda_engine.hooks.marks import MAIN, PROJECT
from sfda_engine.hooks.specs import Hooks
from sfda_engine.plugin.calls import Caller, Hook
from sfda_engine.plugin.selection import PARTS, Selection
from sfda_engine.settings import Settings

HOOKS = [name for name in vars(Hooks) if not name.startswith("_")]
_OF_A_PHASE = ("losses", "partition_parameters", "update_rule")
_OF_THE_RUN = ("stages", "resolved_settings", "augmentations", "log", "state")
# Extra modules and adapters exist to be used by losses, so they come and go with that part.
_PART_OF = {hook: part for part, hook in PARTS.items()} | {
    "modules": "losses",
    "adapters": "losses",
}
# No part can name this, so only a whole plugin has the last word on the weights.
_PART_OF["finish_stage"] = "whole"
_COMMON_WORDS = ("log", "state", "modules", "adapters", "augmentations")
"""A method of such a name need not be meant as a hook."""


class StageHooks:
    """Those that fire in one stage. `hooks[name]` calls one, and `hooks[name, phase]` a phase's."""

    def __init__(self, hooks: Sequence[Hook]) -> None:
        self.all = hooks
        self._callers: dict[tuple[str, str], Caller] = {}

    def __getitem__(self, key: str | tuple[str, str]) -> Caller:
        key = (key, MAIN) if isinstance(key, str) else key
        if key not in self._callers:
            self._callers[key] = Caller([h for h in self.all if (h.name, h.phase) == key])
        return self._callers[key]


class Composition:
    def __init__(self, selections: Sequence[Selection], settings: Mapping[str, Settings]) -> None:
        self.selections = [selection for selection in selections if selection.manifest.factory]
        self._manager = pluggy.PluginManager(PROJECT)
        self._manager.add_hookspecs(Hooks)
        self._hooks: list[Hook] = []
        for selection in self.selections:
            try:
                factory: Any = selection.manifest.factory
                factory = pkgutil.resolve_name(factory) if isinstance(factory, str) else factory
                self.add(selection.name, factory(settings[selection.name]))
            except InputError:
                raise
            except Exception as error:
                raise selection.found.broken(f"{type(error).__name__}: {error}") from error
        self._check_parts()
        self._check_clashes()

    def add(self, name: str, plugin: object) -> None:
        if any(hook.plugin == name for hook in self._hooks):
            raise InputError(f"the plugin name {name} is taken. Rename that plugin.")
        self._manager.register(plugin, name)
        for caller in self._manager.get_hookcallers(plugin) or ():
            if caller.name not in HOOKS:
                raise InputError(f"plugin {name}: {unknown('hook', caller.name, HOOKS)}")
        for hook in HOOKS:
            implementations = getattr(self._manager.hook, hook).get_hookimpls()
            self._hooks += [_checked(Hook(hook, each)) for each in implementations]
            meant = hook not in _COMMON_WORDS and callable(getattr(type(plugin), hook, None))
            if meant and not implementations:
                raise InputError(f"plugin {name}: {hook} would never be called. Add @hookimpl.")
        # The manager is in a reference cycle, which would keep a plugin's tensors after its run.
        self._manager.unregister(plugin)

    def hooks(self, name: str) -> list[Hook]:
        """The implementations of one hook, in command-line order, less the parts not taken."""
        part = _PART_OF.get(name)
        left_out = {s.name for s in self.selections if part and not s.takes(part)}
        return [h for h in self._hooks if h.name == name and h.plugin not in left_out]

    def __getitem__(self, name: str) -> Caller:
        """For a hook that belongs to no stage."""
        return Caller(self.hooks(name))

    def in_stage(self, stage: str, plugins: Sequence[str]) -> StageHooks:
        """The hooks that fire in a stage that `plugins` take part in."""
        hooks = (hook for name in HOOKS for hook in self.hooks(name))
        return StageHooks([h for h in hooks if h.plugin in plugins and h.stage in (None, stage)])

    def _parts_given(self, selection: Selection) -> Iterator[str]:
        for part, hook in PARTS.items():
            if any(h.plugin == selection.name and not h.wraps for h in self.hooks(hook)):
                yield part

    def _check_parts(self) -> None:
        for selection in self.selections:
            family = [s for s in self.selections if s.typed == selection.typed]
            given = {part for member in family for part in self._parts_given(member)}
            if lacking := [part for part in selection.parts or () if part not in given]:
                raise InputError(f"--plugin {selection.typed}: it has no {lacking[0]} part.")

    def _check_clashes(self) -> None:
        for first, second in combinations(self.selections, 2):
            shared = set(self._parts_given(first)) & set(self._parts_given(second))
            clashes = {}
            if "update" in shared:
                clashes["update"] = "an update rule"
            terms = [term for term in first.manifest.terms if term in second.manifest.terms]
            if "losses" in shared and terms:
                clashes["losses"] = f"the loss terms {some(terms)}"
            if clashes:
                rest = ",".join(part for part in self._parts_given(second) if part not in clashes)
                remedy = f"Use --plugin {first.typed} --plugin {second.name}:{rest}"
                raise InputError(
                    f"{first.typed} and {second.typed} clash: both give "
                    f"{' and '.join(clashes.values())}. {remedy if rest else 'Name only one'}."
                )


def _checked(hook: Hook) -> Hook:
    phase = hook.phase != MAIN and hook.name not in _OF_A_PHASE
    if phase or (hook.stage and hook.name in _OF_THE_RUN):
        what = "phase" if phase else "stage"
        raise InputError(f"plugin {hook.plugin}: {hook.name} has no {what} for @during to choose.")
    return hook

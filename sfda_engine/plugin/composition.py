"""A run's plugins, built and registered, with each hook routed to its stage and phase."""

import pkgutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import pluggy

from sfda_engine.errors import InputError, PluginError, some, unknown
from sfda_engine.hookspecs import MAIN, PROJECT, Hooks
from sfda_engine.plugin.selection import PARTS, Selection
from sfda_engine.settings import Settings

HOOKS = [name for name in vars(Hooks) if not name.startswith("_")]
# Extra modules exist to be used by losses, so they come and go with that part.
_PART_OF = {hook: part for part, hook in PARTS.items()} | {"modules": "losses"}
# No part can name this, so only a whole plugin has the last word on the weights.
_PART_OF["finish_stage"] = "whole"


@dataclass(frozen=True)
class Hook:
    """One plugin's implementation of one hook."""

    name: str
    implementation: pluggy.HookImpl

    @property
    def plugin(self) -> str:
        return self.implementation.plugin_name

    @property
    def phase(self) -> str:
        return getattr(self.implementation.function, "phase", MAIN)

    def __call__(self, **arguments: Any) -> Any:
        try:
            return self.implementation.function(
                *(arguments[name] for name in self.implementation.argnames)
            )
        except (InputError, PluginError, OSError):
            raise
        except Exception as error:
            raise self.fault(f"raised {type(error).__name__}: {error}") from error

    def fault(self, what: str) -> PluginError:
        return PluginError(f"plugin {self.plugin}, hook {self.name}: {what}")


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
            self._hooks += [Hook(hook, each) for each in implementations]
        # The manager is in a reference cycle, which would keep a plugin's tensors after its run.
        self._manager.unregister(plugin)

    def hooks(self, name: str) -> list[Hook]:
        """The implementations of one hook, in command-line order, less the parts not taken."""
        part = _PART_OF.get(name)
        left_out = {s.name for s in self.selections if part and not s.takes(part)}
        return [h for h in self._hooks if h.name == name and h.plugin not in left_out]

    def in_stage(self, stage: str, plugins: Sequence[str]) -> dict[str, list[Hook]]:
        """By name, the hooks that fire in a stage that `plugins` take part in."""
        return {
            name: [
                hook
                for hook in self.hooks(name)
                if hook.plugin in plugins
                and getattr(hook.implementation.function, "stage", None) in (None, stage)
            ]
            for name in HOOKS
        }

    def _parts_given(self, selection: Selection) -> Iterator[str]:
        for part, hook in PARTS.items():
            if any(h.plugin == selection.name for h in self.hooks(hook)):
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

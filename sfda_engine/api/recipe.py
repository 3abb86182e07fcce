"""A run's plugins and stages, with the user's settings applied and checked."""

from collections.abc import Mapping
from typing import cast

from sfda_engine.api.options import Options, Sections
from sfda_engine.errors import InputError, some, unknown
from sfda_engine.hooks.marks import SOURCE
from sfda_engine.hooks.preprocessing import Preprocessing
from sfda_engine.hooks.setup import Setup
from sfda_engine.hooks.stage import Recipe
from sfda_engine.plugin.composition import Composition
from sfda_engine.plugin.planning import Planned, plan_stages
from sfda_engine.settings import Depth, validated
from sfda_engine.training.health import GuardSettings
from sfda_engine.training.online import make_one_pass
from sfda_engine.training.source import SourceTraining

GUARD = "guard"


class RunRecipe:
    """A stage may have its plugin's name, and then they share a section of settings."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._kinds = {each.name: each.manifest.settings for each in options.selections}
        if GUARD in self._kinds:
            raise InputError(f"the plugin name {GUARD} is taken. Rename that plugin.")
        self._kinds |= {GUARD: GuardSettings} if options.selections else {}
        self._settings = {
            name: validated(kind, self._section(name, of_stage=False), name)
            for name, kind in self._kinds.items()
        }
        self.composition = Composition(options.selections, self._settings)
        self.composition.add(SOURCE, SourceTraining())

    @property
    def guard_settings(self) -> GuardSettings:
        return cast(GuardSettings, self._settings.get(GUARD, GuardSettings()))

    def _section(self, name: str, of_stage: bool) -> dict:
        own = self._kinds[name].model_fields if name in self._kinds else {}
        return {
            key: value
            for key, value in self._options.sections.get(name, {}).items()
            if of_stage == (key in Recipe.model_fields and key not in own)
        }

    def plan(self, setup: Setup) -> list[Planned]:
        changes = {name: self._section(name, of_stage=True) for name in self._options.sections}
        plan = plan_stages(self.composition, setup, changes, self._options.from_adapt)
        if setup.online:
            make_one_pass(plan, self.composition, self._options.asked)
        known = self.keys(plan)
        for section, values in self._options.asked.items():
            for key in (key for key in values if f"{section}.{key}" not in known):
                if key not in Recipe.model_fields:
                    raise unknown("setting", f"{section}.{key}", known)
                raise InputError(
                    f"cannot set {section}.{key}: this run has no stage {section!r}. "
                    f"Its stages are: {some(p.stage.name for p in plan) or 'none'}."
                )
        return plan

    def keys(self, plan: list[Planned]) -> list[str]:
        """All that `--set` may name."""
        return [f"{name}.{key}" for name, values in self.resolved(plan).items() for key in values]

    def resolved(self, plan: list[Planned], setup: Setup | None = None) -> Sections:
        sections: Sections = {name: each.model_dump() for name, each in self._settings.items()}
        for values, hook in self.composition["resolved_settings"](setup=setup) if setup else ():
            with hook.blamed():
                sections[hook.plugin] = self._settings[hook.plugin].but(**values).model_dump()
        for stage in (planned.stage for planned in plan):
            recipe = stage.model_dump(include=set(Recipe.model_fields))
            sections[stage.name] = sections.get(stage.name, {}) | recipe
        return {name: values for name, values in sections.items() if values}


def rehearsal(sizes: Mapping[str, int], depth: Depth, small_backbone: bool = False) -> Setup:
    """A run of a trained model, for learning what plugins would plan before there is one."""
    images = Preprocessing(image_size=16 if small_backbone else 224, mean=(0.5,), std=(0.5,))
    return Setup(("a", "b", "c"), sizes, depth, depth, False, images, small_backbone, trained=True)

"""What a plugin says about itself without importing torch."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from sfda_engine.settings import Settings

API_VERSION = 1

Need = Literal["source", "labeled_target", "pixels"]
Ability = Literal["labeled_target", "open_set"]


@dataclass(frozen=True, kw_only=True)
class Manifest:
    """The object that an entry point in the group `sfda_engine.plugins` names.

    Attributes:
        summary: One line for `list-plugins`.
        citation: The paper, if there is one.
        factory: `module:Class`, imported only when a run uses it and called with the settings.
        settings: What `--set NAME.key=value` may change.
        needs: `source` images, a `labeled_target`, or `pixels` (it cannot use cached features).
        handles: What it can work with but does not need.
        terms: Its loss terms in the `adapt` stage, so that a clash is found before any work.
        presets: By name, values under the keys that `--set` and config files use.
        includes: Plugins that this one stands for, each with settings.
        api_version: The version of the hooks that it was written for.
    """

    summary: str
    citation: str = ""
    factory: str | None = None
    settings: type[Settings] = Settings
    needs: tuple[Need, ...] = ()
    handles: tuple[Ability, ...] = ()
    terms: tuple[str, ...] = ()
    presets: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    includes: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    api_version: int = 1

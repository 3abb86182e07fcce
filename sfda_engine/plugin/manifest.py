"""What a plugin says about itself without importing torch."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from sfda_engine.settings import Settings

API_VERSION = 1

Need = Literal["source", "labeled_target", "pixels", "guide"]
Ability = Literal["labeled_target", "open_set", "guide", "class_descriptions", "online"]


@dataclass(frozen=True, kw_only=True)
class Manifest:
    """The object that an entry point in the group `sfda_engine.plugins` names.

    Attributes:
        summary: One line for `list-plugins`.
        citation: The paper, if there is one.
        factory: The plugin's class, which is called with the settings. As `module:Class`, it is
            imported only when a run uses it.
        settings: What `--set NAME.key=value` may change.
        needs: `source` images, a `labeled_target`, a `guide`, or `pixels` (no cached features).
        handles: What it can work with but does not need. One that reads the guide's scores
            handles `class_descriptions`.
        terms: Its loss terms in the `adapt` stage, so that a clash is found before any work.
        optimizers: The values of a stage's `optimizer` that its update rule follows. Any other is
            refused; with none listed, any change by the user is.
        labelling_work: From the numbers of images and classes, the multiply-adds that would take
            as long as one round of its pseudo-labels. The plan and `--budget` count on it.
        presets: By name, values under the keys that `--set` and config files use.
        defaults: Run options that it changes, if it is the first whole method named.
        includes: Plugins that come with it, each with settings. They follow it, unless its own
            name stands among them.
        published: Its paper's accuracies, by benchmark suite and then by task or `mean`.
        api_version: The version of the hooks that it was written for.
    """

    summary: str
    citation: str = ""
    factory: str | Callable[[Any], object] | None = None
    settings: type[Settings] = Settings
    needs: tuple[Need, ...] = ()
    handles: tuple[Ability, ...] = ()
    terms: tuple[str, ...] = ()
    optimizers: tuple[str, ...] = ()
    labelling_work: Callable[[int, int], float] | None = None
    presets: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    defaults: Mapping[str, Any] = field(default_factory=dict)
    includes: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    published: Mapping[str, Mapping[str, float]] = field(default_factory=dict)
    api_version: int = API_VERSION

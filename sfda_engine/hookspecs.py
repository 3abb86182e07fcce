"""Every hook. Each docstring is the contract.

A plugin is an object whose methods are marked `@hookimpl`; a method takes only the arguments
that it needs. Its hooks fire in the stages that it planned (`adapt`, if it planned none), and
`losses`, `partition_parameters` and `update_rule` in the main phase, unless `@during` says
otherwise. Plugins are called in command-line order.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

import pluggy

if TYPE_CHECKING:
    from pathlib import Path

    from torch import Tensor, nn

    from sfda_engine.training.context import Context, PseudoLabels
    from sfda_engine.training.optimizer import Parameter
    from sfda_engine.training.stage import Setup, Stage
    from sfda_engine.training.step import Step

PROJECT = "sfda_engine"
hookspec = pluggy.HookspecMarker(PROJECT)
hookimpl = pluggy.HookimplMarker(PROJECT)

SOURCE, ADAPT, MAIN = "source", "adapt", "main"

F = TypeVar("F", bound=Callable[..., Any])


def during(*, stage: str | None = None, phase: str = MAIN) -> Callable[[F], F]:
    """Narrow a hook to one of its plugin's stages, or move it to another phase."""

    def mark(method: F) -> F:
        method.__dict__.update(stage=stage, phase=phase)
        return method

    return mark


class Hooks(Protocol):
    @hookspec
    def pseudo_labels(self, context: Context, labels: PseudoLabels) -> PseudoLabels:
        """Label the whole target, before each epoch, from the eval pass `context.target`.

        `labels` are the previous plugin's; the first gets the model's own probabilities.
        Return new ones of the same shapes. Losses read them from `step.pseudo_labels`.
        """

    @hookspec
    def partition_parameters(
        self, step: Step, parameters: Sequence[Parameter]
    ) -> Mapping[str, Tensor | bool]:
        """Say, before each update's forward pass, what is active.

        Map a parameter's name to a bool, or to a bool tensor of its shape. One left out is
        active. An entry is active only if every plugin finds it so.
        """

    @hookspec
    def update_rule(self, step: Step, parameters: Sequence[Parameter]) -> None:
        """Move each parameter's `value` in place, from its `gradient` and `active` mask.

        It replaces the stage's optimiser and owns its momentum. Only one plugin may give it.
        Without one, the optimiser moves the active entries and the rest stay fixed.
        """

    @hookspec
    def losses(self, step: Step) -> Mapping[str, Tensor]:
        """Return named scalar terms, already weighted. The engine logs, adds and minimises them.

        Get the network's outputs only from `step.forward`. The same name twice is a conflict.
        If no plugin returns a term, the update is skipped.
        """

    @hookspec
    def stages(self, setup: Setup) -> Sequence[Stage]:
        """Plan this plugin's stages, in order. It may be called more than once: keep it pure.

        Plugins share the stage named `adapt`; the first sets its recipe and later ones add
        streams. A stage named `source` replaces the core's source training.
        """

    @hookspec
    def start_stage(self, context: Context) -> Stage | str | None:
        """Decide about `context.stage` as it comes up, given the model and the last eval pass.

        Return a changed stage, a reason to skip it (empty, to skip it silently), or None to run
        it as planned. A resumed stage is not started again, so keep what you decide in the stage
        or in `state`.
        """

    @hookspec
    def modules(self, context: Context) -> Mapping[str, nn.Module]:
        """Build extra modules for this stage. The engine moves, trains and saves them.

        Find them in `step.modules`. One that keeps its name keeps its weights across stages.
        """

    @hookspec
    def after_step(self, step: Step) -> None:
        """Look at a step once all its phases are done. Gradients are off."""

    @hookspec
    def finish_stage(self, context: Context, labels: PseudoLabels) -> None:
        """Change the weights of `context.network` once more, after the stage's last step.

        The last eval pass follows, so the guard and the run's figures see the change. `labels`
        are the last epoch's. Gradients are off, and the network is in eval mode.
        """

    @hookspec
    def after_epoch(self, context: Context) -> Mapping[str, float] | None:
        """Look at an epoch after its eval pass. Return figures for its line of metrics."""

    @hookspec
    def log(self, record: Mapping[str, Any], folder: Path) -> None:
        """Take an epoch's line of metrics, from any stage, less the figures that rest on labels.

        `folder` is the run's. Of several processes, only the one that writes calls this.
        """

    @hookspec
    def state(self) -> dict[str, Any]:
        """Return the live dict that holds all that the plugin remembers between epochs.

        Its values are tensors, numbers, strings, and lists and dicts of those. The engine saves
        it, and refills it in place when a run resumes.
        """

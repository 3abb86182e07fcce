"""Every hook. Each docstring is the contract, and docs/hooks.md says where and in what order
they fire."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from torch import Tensor, nn

from sfda_engine.hooks.context import Context
from sfda_engine.hooks.marks import hookspec
from sfda_engine.hooks.setup import Setup
from sfda_engine.hooks.stage import Stage
from sfda_engine.hooks.step import Step
from sfda_engine.hooks.values import Parameter, PseudoLabels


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
        Without one, the optimiser moves the active entries and the rest stay fixed. If it follows
        `step.stage.optimizer`, list those that it knows in the manifest's `optimizers`.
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
    def resolved_settings(self, setup: Setup) -> Mapping[str, Any]:
        """Give the values of those of its settings whose defaults depend on the run.

        They go into the run's `config.toml`.
        """

    @hookspec
    def augmentations(self) -> Mapping[str, Callable[[Tensor], Tensor]]:
        """Name augmentations of its own, for a stream's `views`.

        Each maps (n, channels, height, width) images from 0 to 1, already cropped and flipped at
        random, to others of that shape. The engine normalises them.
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
    def adapters(self, context: Context) -> Mapping[str, nn.Module]:
        """Train some of the network's tensors through modules, as LoRA does.

        Map a name in `context.network.named_parameters()` to a module that takes that tensor and
        returns its adapted value. The module trains in the tensor's place, at the stage's
        `learning_rate`. Its result is merged into the network after every epoch.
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

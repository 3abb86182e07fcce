"""The one training loop: stages, their epochs, and what happens between epochs."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from sfda_engine.data.bank import Domain
from sfda_engine.errors import InputError, TrainingError
from sfda_engine.functional import even_shares
from sfda_engine.hookspecs import SOURCE
from sfda_engine.model.network import PARTS, Outputs, load_weights
from sfda_engine.plugin.composition import Composition, Hook
from sfda_engine.progress import Reporter
from sfda_engine.training import class_prior, validation
from sfda_engine.training.budget import Budget
from sfda_engine.training.class_prior import ClassPrior
from sfda_engine.training.context import Context, PseudoLabels
from sfda_engine.training.guard import Breakdown, Guard
from sfda_engine.training.health import Health, Supervision
from sfda_engine.training.iteration import Iterations, Totals
from sfda_engine.training.optimizer import learning_statistics
from sfda_engine.training.passes import Passes
from sfda_engine.training.planning import Planned
from sfda_engine.training.position import Position
from sfda_engine.training.sampling import batch_size, seed_everything
from sfda_engine.training.stage import Setup, Stage

_STEPS_BETWEEN_CHECKS_ON_A_GPU = 25
_STATISTICS_SAMPLE = 512
"""BatchNorm's statistics settle within a few hundred images."""

Hooks = Mapping[str, list[Hook]]


class Observer(Protocol):
    """Scores and records a run. Nothing flows back from it into training."""

    def source_ready(self, target: Outputs | None) -> None: ...

    def epoch_done(self, record: dict[str, Any], target: Outputs | None) -> None: ...

    def stage_done(self, stage: Stage, target: Outputs) -> None: ...

    def may_save(self, trainer: "Trainer") -> None: ...


@dataclass
class Trainer:
    """Runs a plan.

    Attributes:
        domains: By role. The target has no labels; `validation` may stand for a held-out tenth.
        given_logits: Another model's outputs for the target, which stand for the source model's.
        given_prior: The classes' shares, unless they are to be estimated.
        target: The last eval pass.
    """

    plan: Sequence[Planned]
    composition: Composition
    setup: Setup
    passes: Passes
    domains: Mapping[str, Domain]
    seed: int
    budget: Budget
    guard: Guard
    observer: Observer
    reporter: Reporter
    given_logits: Tensor | None = None
    given_prior: Tensor | None = None
    guide: Tensor | None = None
    position: Position = field(default_factory=Position)
    target: Outputs | None = None

    def __post_init__(self) -> None:
        self._prior = ClassPrior(even_shares(self.setup.classes, self.passes.runtime.device))

    def run(self) -> None:
        """Leaves the model to keep in the network, and its outputs in `target`."""
        position, fell_back = self.position, False
        try:
            for planned in self.plan[position.index :]:
                if planned.stage.name != SOURCE:
                    self._meet_target()
                self._run_stage(planned)
                position.next_stage()
            self._meet_target()
            self.guard.check()
        except Breakdown as breakdown:
            if not position.source_ready:
                raise InputError(
                    f"source training broke down: {breakdown}. Lower source.learning_rate."
                ) from None
            if not self.guard.acts:
                raise TrainingError(
                    f"{breakdown}. With --guard off, there is no earlier model to keep."
                ) from None
            self.guard.fall_back(breakdown)
            self.passes.use_features(self.setup.depth == "head")
            fell_back = True
        if fell_back or (self.given_logits is not None and not self.guard.trained):
            self.target = self.passes.evaluate(self.domains["target"])

    def verdict(self) -> tuple[str, str]:
        """The verdict and its reason."""
        verdict, reason = self.guard.verdict()
        return verdict, " ".join([*self.position.notes, reason])

    def state_dict(self) -> dict[str, Any]:
        target = self.target
        return {
            "position": vars(self.position),
            "guard": self.guard.state_dict(),
            "class_prior": self._prior.state_dict(),
            "network": self.passes.network.state_dict(),
            "target": target and (target.features, target.logits, target.backbone),
            "plugins": {hook.plugin: hook() for hook in self.composition.hooks("state")},
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        position = self.position = Position(**state["position"])
        # By name, since another release may plan other stages around it.
        assert position.stage
        position.index = [each.stage.name for each in self.plan].index(position.stage["name"])
        self.guard.load_state_dict(state["guard"])
        if state["class_prior"]:
            self._prior = ClassPrior(**state["class_prior"], say=self._say)
        load_weights(self.passes.network, state["network"])
        self.passes.use_features(False)
        self.target = state["target"] and Outputs(*state["target"])
        for hook in self.composition.hooks("state"):
            hook().update(state["plugins"].get(hook.plugin, {}))

    def _meet_target(self) -> None:
        """Once the source model is ready, see what it makes of the target."""
        if self.position.source_ready:
            return
        self.position.source_ready = True
        if domain := self.domains.get("target"):
            seed_everything(self.seed, "target")
            self.passes.use_features(self.setup.depth == "head")
            target = self.passes.evaluate(domain)
            if self.given_logits is not None:
                target = Outputs(target.features, self.given_logits, target.backbone)
            if not target.logits.isfinite().all():
                raise InputError("the model's outputs are not finite. Check --mean and --std.")
            self.target = target
            self.guard.start(target)
            self._prior = class_prior.settle(target, domain, self.passes, self.given_prior)
            self._prior.say = self._say
        self.observer.source_ready(self.target)
        self.guard.cover()

    def _run_stage(self, planned: Planned) -> None:
        position = self.position
        hooks = self.composition.in_stage(planned.stage.name, planned.plugins)
        if position.stage is None:
            if (started := self._start(planned.stage, hooks)) is None:
                return
            position.stage = started.model_dump()
        stage = Stage.model_validate(position.stage)
        self.passes.use_features(stage.depth == "head")
        self.guard.cover()
        if not position.epoch and self._refresh_statistics(stage):
            self.target = self.passes.evaluate(self.domains["target"], exact=False)
        modules = self._modules(stage, hooks)
        domains, held = dict(self.domains), None
        if stage.validate_source and (held := domains.get("validation")) is None:
            domains["source"], held = validation.hold_out(domains["source"], self.seed)
        steps = Iterations(
            stage, self.setup, self.passes, domains, modules, hooks, self.seed, self._prior
        )
        steps.optimizer.state = position.optimizer

        while position.epoch < stage.epochs:
            started_at = time.perf_counter()
            seed_everything(self.seed, stage.name, position.epoch)
            context = self._context(stage, modules, hooks)
            labels = context.pseudo_labels() if self.target else None
            totals = self._run_epoch(context, labels, steps, held)
            position.epoch += 1
            if self.budget.is_spent(stage):
                self._say(f"The budget ended {stage.name} in epoch {position.epoch}.")
                stage = stage.but(epochs=position.epoch)
                position.stage = stage.model_dump()
            if labels and position.epoch == stage.epochs:
                self._finish(self._context(stage, modules, hooks), labels, hooks)
            health = self._examine(
                stage, learnt=bool(totals.means("losses") or hooks["finish_stage"])
            )
            figures = totals.means("figures") | health.figures
            with torch.no_grad():
                for hook in hooks["after_epoch"]:
                    figures |= hook(context=self._context(stage, modules, hooks)) or {}
            if held and position.best:
                figures["source_accuracy"] = position.best["accuracy"]
            record = {"stage": stage.name, "epoch": position.epoch, "epochs": stage.epochs}
            record |= {"seconds": time.perf_counter() - started_at}
            self.observer.epoch_done(
                {**record, "losses": totals.means("losses"), **figures}, self.target
            )
            self.guard.check(health)
            position.modules |= {name: module.state_dict() for name, module in modules.items()}
            self.observer.may_save(self)

        if held and position.best:
            load_weights(self.passes.network, position.best.pop("weights"))
        position.finished.append(stage.name)
        if self.target and stage.trains:
            self.observer.stage_done(stage, self.target)

    def _start(self, stage: Stage, hooks: Hooks) -> Stage | None:
        """The stage as its hooks and the budget leave it, or None if it is skipped."""
        if not stage.epochs:
            return None
        untouched = self.passes.copied_weights() if hooks["start_stage"] else {}
        decided = self._decided(stage, hooks)
        fitted = decided and self._within_budget(decided)
        if fitted is None and untouched:  # A hook may have prepared the network for it.
            load_weights(self.passes.network, untouched)
        return fitted

    def _decided(self, stage: Stage, hooks: Hooks) -> Stage | None:
        seed_everything(self.seed, stage.name, "start")
        for hook in hooks["start_stage"]:
            with torch.no_grad():
                decision = hook(context=self._context(stage, {}, hooks))
            if isinstance(decision, str):
                if decision and not stage.optional:
                    self._say(f"Skipped {stage.name}: {decision}.")
                return None
            stage = decision or stage
        return stage

    def _within_budget(self, stage: Stage) -> Stage | None:
        later = [planned.stage for planned in self.plan[self.position.index + 1 :]]
        fitted = self.budget.fitted(stage, later)
        if fitted is None and stage.name == SOURCE:
            raise InputError("--budget leaves no time to train the source model. Raise it.")
        if fitted is not stage:
            self._say(f"The budget {'shortened' if fitted else 'left no time for'} {stage.name}.")
        return fitted

    @torch.no_grad()
    def _finish(self, context: Context, labels: PseudoLabels, hooks: Hooks) -> None:
        self._refresh_statistics(context.stage)
        self.passes.network.eval()
        for hook in hooks["finish_stage"]:
            hook(context=context, labels=labels)

    def _refresh_statistics(self, stage: Stage) -> bool:
        """Whether the stage has any to refresh."""
        share = self._prior.statistics_share(stage) * stage.refresh_statistics
        if layers := learning_statistics(self.passes.network, stage, share):
            target = self.domains["target"]
            sample = target.subset(target.sample(_STATISTICS_SAMPLE))
            self.passes.with_own_statistics(sample, layers, keep=True)
        return bool(layers)

    @property
    def _say(self) -> Callable[[str], None]:
        """It holds no reference to the trainer, which would then outlive its run in a cycle."""
        notes, reporter = self.position.notes, self.reporter

        def say(note: str) -> None:
            notes.append(note)
            reporter.say(note, "bold")

        return say

    def _modules(self, stage: Stage, hooks: Hooks) -> dict[str, nn.Module]:
        seed_everything(self.seed, stage.name, "modules")
        modules: dict[str, nn.Module] = {}
        for hook in hooks["modules"]:
            for name, module in hook(context=self._context(stage, {}, hooks)).items():
                if name in modules or name in PARTS:
                    raise hook.fault(f"the module name {name} is taken")
                modules[name] = module.to(self.passes.runtime.device)
                if name in self.position.modules:
                    module.load_state_dict(self.position.modules[name])
        return modules

    def _context(self, stage: Stage, modules: Mapping[str, nn.Module], hooks: Hooks) -> Context:
        position, classes = self.position, self.setup.classes
        unseen = Outputs(torch.empty(0, self.passes.network.feature_width), torch.empty(0, classes))
        return Context(
            setup=self.setup,
            stage=stage,
            epoch=position.epoch,
            target=self.target or unseen,
            modules=modules,
            guide=self.guide,
            finished=tuple(position.finished),
            say=self._say,
            affords=self.budget.affords,
            _prior=self._prior,
            _passes=self.passes,
            _domains=self.domains,
            _labelers=hooks["pseudo_labels"],
        )

    def _run_epoch(
        self, context: Context, labels: PseudoLabels | None, steps: Iterations, held: Domain | None
    ) -> Totals:
        stage, epoch, totals, detail = context.stage, context.epoch, Totals(), ""
        images = sum(batch_size(stage, stream) for stream in stage.streams.values())
        first, last = epoch * steps.per_epoch, (epoch + 1) * steps.per_epoch - 1
        # Reading a loss makes the host wait for a GPU.
        every = 1 if self.passes.runtime.device.type == "cpu" else _STEPS_BETWEEN_CHECKS_ON_A_GPU
        steps.reset_modes()
        title = f"{stage.name} {epoch + 1}/{stage.epochs}"
        with self.reporter.task(title, images * steps.per_epoch) as advance:
            for index in range(first, last + 1):
                steps.run(index, labels, totals)
                if (last - index) % every == 0:
                    detail = _checked(totals.means("losses"), steps.term_owners, context)
                    if self.budget.is_spent(stage):
                        break
                advance(images, detail)
                if held and validation.is_due(index + 1, steps.total):
                    validation.validate(self.passes, held, self.position.best)
                    steps.reset_modes()
        return totals

    def _examine(self, stage: Stage, learnt: bool) -> Health:
        """The epoch's one eval pass, which serves the guard, the metrics and the next labels."""
        if not self.target or not stage.trains:
            return Health({})
        position, domain = self.position, self.domains["target"]
        # A stage's last pass may become the run's predictions, which must be the saved model's.
        last = position.epoch == stage.epochs
        if last and any(each.stage.depth == "head" for each in self.plan[position.index + 1 :]):
            self.target = self.passes.evaluate_and_cache(domain)
        else:
            self.target = self.passes.evaluate(domain, exact=last)
        when = f"epoch {position.epoch} of {stage.name}"
        share = 1 if stage.batch_statistics is None else stage.batch_statistics
        opening = last and set(position.finished) <= {SOURCE}
        early_statistics = opening and not learnt and share < 1
        return self.guard.examine(self.target, when, self._supervision, early_statistics)

    @property
    def _supervision(self) -> Supervision:
        adapting = (each.stage for each in self.plan if each.stage.name != SOURCE)
        roles = {stream.data for stage in adapting for stream in stage.streams.values()}
        return Supervision("source" in roles, "labeled_target" in self.domains)


def _checked(losses: Mapping[str, float], owners: Mapping[str, str], context: Context) -> str:
    """The losses as a line of progress, if all are finite."""
    for name, loss in losses.items():
        if not math.isfinite(loss):
            raise Breakdown(
                f"the term {name} from the losses hook of {owners[name]} became {loss}, "
                f"in epoch {context.epoch + 1} of {context.stage.name}"
            )
    return "  ".join(f"{name} {loss:.3f}" for name, loss in losses.items())

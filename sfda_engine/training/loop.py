"""The one training loop: stages, their epochs, and what happens between epochs."""

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from sfda_engine.data.bank import Domain
from sfda_engine.errors import InputError
from sfda_engine.functional import even_shares
from sfda_engine.hookspecs import SOURCE
from sfda_engine.model.network import PARTS, Outputs
from sfda_engine.plugin.composition import Composition, Hook
from sfda_engine.progress import Reporter
from sfda_engine.training import fallback, guard, validation
from sfda_engine.training.budget import Budget
from sfda_engine.training.context import Context
from sfda_engine.training.fallback import Breakdown
from sfda_engine.training.iteration import Iterations, Totals
from sfda_engine.training.passes import Passes
from sfda_engine.training.planning import Planned
from sfda_engine.training.position import Position
from sfda_engine.training.sampling import batch_size, seed_everything
from sfda_engine.training.stage import Setup, Stage
from sfda_engine.training.survey import survey

_STEPS_BETWEEN_CHECKS_ON_A_GPU = 25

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
    observer: Observer
    reporter: Reporter
    given_logits: Tensor | None = None
    given_prior: Tensor | None = None
    guide: Tensor | None = None
    position: Position = field(default_factory=Position)
    target: Outputs | None = None

    def run(self) -> None:
        """Leaves the model to keep in the network, and its outputs in `target`."""
        position = self.position
        try:
            for planned in self.plan[position.index :]:
                if planned.stage.name != SOURCE:
                    self._meet_target()
                self._run_stage(planned)
                position.next_stage()
            self._meet_target()
            if position.ailment:
                raise Breakdown(f"{position.ailment}, at the end of {position.finished[-1]}")
        except Breakdown as breakdown:
            if position.reference is None:
                raise InputError(
                    f"source training broke down: {breakdown}. Lower source.learning_rate."
                ) from None
            fallback.restore(position, self.passes, breakdown)
            self.passes.use_features(self.setup.depth == "head")
        if position.ailment or (self.given_logits is not None and not position.healthy_at):
            self.target = self.passes.evaluate(self.domains["target"])

    def state_dict(self) -> dict[str, Any]:
        target = self.target
        return {
            "position": vars(self.position),
            "network": self.passes.network.state_dict(),
            "target": target and (target.features, target.logits, target.backbone),
            "plugins": {hook.plugin: hook() for hook in self.composition.hooks("state")},
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.position = Position(**state["position"])
        self.passes.network.load_state_dict(state["network"])
        self.passes.use_features(False)
        self.target = state["target"] and Outputs(*state["target"])
        for hook in self.composition.hooks("state"):
            hook().update(state["plugins"][hook.plugin])

    def _meet_target(self) -> None:
        """Once the source model is ready, see what it makes of the target."""
        position = self.position
        if position.reference is not None:
            return
        position.reference = {}
        if "target" in self.domains:
            seed_everything(self.seed, "target")
            self.passes.use_features(self.setup.depth == "head")
            target = self.passes.evaluate(self.domains["target"])
            if self.given_logits is not None:
                target = Outputs(target.features, self.given_logits, target.backbone)
            if not target.logits.isfinite().all():
                raise InputError("the model's outputs are not finite. Check --mean and --std.")
            self.target, position.reference = target, guard.reference(target)
            found = survey(target, self.domains["target"], self.passes, self.given_prior)
            position.class_prior, position.narrow = found.prior, found.narrow
            if found.note:
                self._say(found.note)
        self.observer.source_ready(self.target)
        fallback.cover(position, self.passes)

    def _run_stage(self, planned: Planned) -> None:
        position = self.position
        hooks = self.composition.in_stage(planned.stage.name, planned.plugins)
        if position.stage is None:
            if (started := self._start(planned.stage, hooks)) is None:
                return
            position.stage = started.model_dump()
        stage = Stage.model_validate(position.stage)
        self.passes.use_features(stage.depth == "head")
        if stage.name != SOURCE:
            fallback.cover(position, self.passes)
        modules = self._modules(stage, hooks)
        domains, held = dict(self.domains), None
        if stage.validate_source and (held := domains.get("validation")) is None:
            domains["source"], held = validation.hold_out(domains["source"], self.seed)
        steps = Iterations(stage, self.setup, self.passes, domains, modules, hooks, self.seed)
        steps.optimizer.state = position.optimizer
        steps.keep_statistics = position.narrow

        while position.epoch < stage.epochs:
            started_at = time.perf_counter()
            seed_everything(self.seed, stage.name, position.epoch)
            totals = self._run_epoch(self._context(stage, modules, hooks), steps, held)
            position.epoch += 1
            if self.budget.is_spent(stage):
                self._say(f"The budget ended {stage.name} in epoch {position.epoch}.")
                stage = stage.but(epochs=position.epoch)
                position.stage = stage.model_dump()
            health = self._examine(stage)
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
            if health.collapse:
                raise Breakdown(f"{health.collapse}, in epoch {position.epoch} of {stage.name}")
            position.modules |= {name: module.state_dict() for name, module in modules.items()}
            self.observer.may_save(self)

        if held and position.best:
            self.passes.network.load_state_dict(position.best.pop("weights"), strict=False)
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
            self.passes.network.load_state_dict(untouched, strict=False)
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

    def _say(self, note: str) -> None:
        self.position.notes.append(note)
        self.reporter.say(note, "bold")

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
        even = even_shares(classes, self.passes.runtime.device)
        return Context(
            setup=self.setup,
            stage=stage,
            epoch=position.epoch,
            target=self.target or unseen,
            modules=modules,
            class_prior=even if position.class_prior is None else position.class_prior,
            narrow=position.narrow,
            guide=self.guide,
            finished=tuple(position.finished),
            say=self._say,
            affords=self.budget.affords,
            _passes=self.passes,
            _domains=self.domains,
            _labelers=hooks["pseudo_labels"],
        )

    def _run_epoch(self, context: Context, steps: Iterations, held: Domain | None) -> Totals:
        stage, epoch, totals, detail = context.stage, context.epoch, Totals(), ""
        labels = context.pseudo_labels() if self.target else None
        images = sum(batch_size(stage, stream) for stream in stage.streams.values())
        first, last = epoch * steps.per_epoch, (epoch + 1) * steps.per_epoch - 1
        # Reading a loss makes the host wait for a GPU.
        every = 1 if self.passes.runtime.device.type == "cpu" else _STEPS_BETWEEN_CHECKS_ON_A_GPU
        position = self.position
        watched = self.target and not epoch
        meter = fallback.JoltMeter(position, stage, context.parameters()) if watched else None
        steps.reset_modes()
        title = f"{stage.name} {epoch + 1}/{stage.epochs}"
        with self.reporter.task(title, images * steps.per_epoch) as advance:
            for index in range(first, last + 1):
                steps.run(index, labels, context.class_prior, totals)
                if meter and index + 1 == min(guard.FIRST_STEPS, steps.per_epoch):
                    meter.read()
                    meter = None
                if (last - index) % every == 0:
                    detail = _checked(totals.means("losses"), steps.term_owners, context)
                    if self.budget.is_spent(stage):
                        break
                advance(images, detail)
                if held and validation.is_due(index + 1, steps.total):
                    validation.validate(self.passes, held, position.best)
                    steps.reset_modes()
        return totals

    def _examine(self, stage: Stage) -> guard.Health:
        """The epoch's one eval pass, which serves the guard, the metrics and the next labels."""
        position = self.position
        if not position.reference or not stage.trains:
            return guard.Health({})
        # A stage's last pass may become the run's predictions, which must be the saved model's.
        self.target = self.passes.evaluate(self.domains["target"], position.epoch == stage.epochs)
        taught = "labeled_target" in self.domains
        return fallback.examine(position, self.passes, stage, self.target, taught)


def _checked(losses: Mapping[str, float], owners: Mapping[str, str], context: Context) -> str:
    """The losses as a line of progress, if all are finite."""
    for name, loss in losses.items():
        if not math.isfinite(loss):
            raise Breakdown(
                f"the term {name} from the losses hook of {owners[name]} became {loss}, "
                f"in epoch {context.epoch + 1} of {context.stage.name}"
            )
    return "  ".join(f"{name} {loss:.3f}" for name, loss in losses.items())

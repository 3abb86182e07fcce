"""The one training loop: stages, their epochs, and what happens between epochs."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from sfda_engine.data.image_cache import Domain
from sfda_engine.errors import InputError, TrainingError
from sfda_engine.hooks.marks import SOURCE
from sfda_engine.hooks.stage import Stage
from sfda_engine.hooks.values import Outputs, PseudoLabels
from sfda_engine.model.network import copied_weights, load_weights
from sfda_engine.plugin import planning
from sfda_engine.plugin.composition import Composition, StageHooks
from sfda_engine.plugin.planning import Planned
from sfda_engine.training import online, stage_start
from sfda_engine.training.batches import Batches
from sfda_engine.training.context import Run, TrainingContext
from sfda_engine.training.guard import Failure, Guard
from sfda_engine.training.health import Health
from sfda_engine.training.inputs import PixelInputs, inputs_for, plain_inputs
from sfda_engine.training.monitoring import Means, Profiler
from sfda_engine.training.sampling import seed_everything
from sfda_engine.training.step import Learner
from sfda_engine.training.validation import Validation

_STEPS_BETWEEN_CHECKS_ON_A_GPU = 25
_STATISTICS_SAMPLE = 512
"""BatchNorm's statistics settle within a few hundred images."""

Evaluate = Callable[[Domain], Outputs]


class Observer(Protocol):
    """Scores and records a run. Nothing flows back from it into training."""

    def source_ready(self, target: Outputs | None, evaluate: Evaluate) -> None: ...

    def pseudo_labelled(self, labels: PseudoLabels) -> None: ...

    def predicted_online(self, rows: Tensor, logits: Tensor) -> None: ...

    def epoch_done(self, record: dict[str, Any], target: Outputs | None) -> None: ...

    def stage_done(self, stage: Stage, target: Outputs, evaluate: Evaluate) -> None: ...


@dataclass
class TrainerState:
    """Attributes:
    stage: The running one, as its hooks and the budget left it, dumped; None between stages.
    modules: The last state of every extra module, by name.
    source_ready: Whether the source model is trained, and has met any target.
    """

    stage: dict[str, Any] | None = None
    epoch: int = 0
    modules: dict[str, Any] = field(default_factory=dict)
    source_ready: bool = False
    finished: list[str] = field(default_factory=list)


@dataclass
class Trainer:
    """`target` is the last eval pass, and `may_save` takes any snapshot that is due."""

    run: Run
    plan: Sequence[Planned]
    composition: Composition
    inputs: PixelInputs
    guard: Guard
    observer: Observer
    profiler: Profiler
    may_save: Callable[[Callable[[], dict[str, Any]]], None]
    validation: Validation = field(default_factory=Validation)
    target: Outputs | None = None
    _state: TrainerState = field(default_factory=TrainerState)

    def train(self, snapshot: Mapping[str, Any] | None) -> None:
        """Leaves the model to keep in the network, and its outputs in `target`."""
        # By name, since another release may plan other stages around it.
        names = [planned.stage.name for planned in self.plan]
        first = names.index(self._restore(snapshot)) if snapshot else 0
        try:
            for index in range(first, len(names)):
                if names[index] != SOURCE:
                    self._meet_target()
                resumed = snapshot["learner"] if snapshot and index == first else None
                with self.profiler.tracing(names[index]):
                    self._run_stage(self.plan[index], self.plan[index + 1 :], resumed)
                self._state.stage, self._state.epoch = None, 0
            self._meet_target()
            self.guard.check()
        except Failure as failure:
            self._fall_back(failure)
        if self.run.given_logits is not None and not self.guard.trained:
            self._evaluate_afresh()

    def review(self) -> None:
        """Evaluate and judge a model whose weights a hook changed after the last eval pass."""
        self.guard.examine(self._evaluate_afresh(), "the last hook", early_statistics=False)
        try:
            self.guard.check()
        except Failure as failure:
            self._fall_back(failure)

    def _fall_back(self, failure: Failure) -> None:
        if not self._state.source_ready:
            advice = "Lower source.learning_rate."
            raise InputError(f"source training broke down: {failure}. {advice}") from None
        if not self.guard.acts:
            advice = "With --guard off, there is no earlier model to keep."
            raise TrainingError(f"{failure}. {advice}") from None
        self.guard.fall_back(failure)
        self._evaluate_afresh()

    def _evaluate_afresh(self) -> Outputs:
        pixels = plain_inputs(self.inputs, on_features=False)
        self.inputs = plain_inputs(pixels, self.run.setup.depth == "head")
        self.target = self.inputs.evaluate(self.run.domains["target"])
        return self.target

    def _meet_target(self) -> None:
        """Once the source model is ready, see what it makes of the target."""
        if self._state.source_ready:
            return
        run, self._state.source_ready = self.run, True
        if domain := run.domains.get("target"):
            seed_everything(run.seed, "target")
            self.inputs = plain_inputs(self.inputs, run.setup.depth == "head")
            target = self.inputs.evaluate(domain)
            if run.given_logits is not None:
                target = replace(target, logits=run.given_logits)
            if not target.logits.isfinite().all():
                raise InputError("the model's outputs are not finite. Check --mean and --std.")
            self.target = target
            self.guard.start(target)
            if (labelled := run.domains.get("labeled_target")) and labelled.labels is not None:
                self.guard.meet_labels(self.inputs.evaluate(labelled), labelled.labels)
            run.prior.settle(target, domain, self.inputs)
        self.observer.source_ready(self.target, self.inputs.evaluate)
        self.guard.cover(backbone=not self.inputs.on_features)

    def _run_stage(self, planned: Planned, later: Sequence[Planned], resumed: Any) -> None:
        run, state, device = self.run, self._state, self.inputs.runtime.device
        hooks = self.composition.in_stage(planned.stage.name, planned.plugins)
        if state.stage is None:
            if (started := self._start(planned.stage, hooks, later)) is None:
                return
            if self.target and run.arrival is not None:
                started = online.in_order(started, run.arrival)
            state.stage = started.model_dump()
        stage = Stage.model_validate(state.stage)
        self.inputs = plain_inputs(self.inputs, stage.on_features)
        self.guard.cover(backbone=not stage.on_features)
        if not state.epoch and self._refresh_statistics(self._context(stage, hooks)):
            self.target = self.inputs.evaluate(run.domains["target"], exact=False)

        seed_everything(run.seed, stage.name, "modules")
        modules = stage_start.extra_modules(
            self._context(stage, hooks), hooks, state.modules, device
        )
        adapters = stage_start.adapters(self._context(stage, hooks), hooks, device)
        trained = modules | {stage_start.ADAPTERS: adapters}
        plan = self._context(stage, hooks, trained).plan(frozenset(adapters.adapted.values()))
        self.inputs = inputs_for(plan, self.inputs, bool(adapters or stage.feature_maps))
        own = planning.own_augmentations(self.composition)
        planning.check_fit(stage, own, plan.network)
        domains = self.validation.hold_out(stage, run.domains, run.seed)
        batches = Batches(stage, domains, self.inputs, own, run.seed)
        learner = Learner(
            plan, run.setup, self.inputs, hooks, modules, adapters, run.prior, batches.per_epoch
        )
        if resumed:
            learner.load_state_dict(resumed)
        changes_network = bool(self.target and (stage.trains or adapters))

        while state.epoch < stage.epochs:
            started_at = time.perf_counter()
            seed_everything(run.seed, stage.name, state.epoch)
            labels = self._context(stage, hooks, modules).pseudo_labels() if self.target else None
            if labels and hooks["pseudo_labels"].hooks:
                self.observer.pseudo_labelled(labels)
            losses, figures = self._run_epoch(learner, batches, labels)
            state.epoch += 1
            if run.budget.is_spent(stage):
                run.notes.say(f"The budget ended {stage.name} in epoch {state.epoch}.")
                stage = stage.but(epochs=state.epoch)
                state.stage = stage.model_dump()
            learner.pause(last=state.epoch == stage.epochs)
            if labels and state.epoch == stage.epochs:
                self._finish(self._context(stage, hooks, modules), hooks, labels)
            learnt = bool(losses or hooks["finish_stage"])
            health = self._examine(stage, later, learnt) if changes_network else Health({})
            figures |= health.figures
            with torch.no_grad():
                for more, _ in hooks["after_epoch"](context=self._context(stage, hooks, modules)):
                    figures |= more
            record = {"stage": stage.name, "epoch": state.epoch, "epochs": stage.epochs}
            record |= {"seconds": time.perf_counter() - started_at, "losses": losses}
            self.observer.epoch_done(record | figures | self.validation.figures(), self.target)
            self.guard.check(health)
            state.modules |= {name: module.state_dict() for name, module in modules.items()}
            self.may_save(lambda: self._snapshot(learner))

        self.validation.keep_best(plan.network)
        self.inputs = plain_inputs(self.inputs, self.inputs.on_features)
        state.finished.append(stage.name)
        if self.target and changes_network:
            self.observer.stage_done(stage, self.target, self.inputs.evaluate)

    def _start(self, stage: Stage, hooks: StageHooks, later: Sequence[Planned]) -> Stage | None:
        """The stage as its hooks and the budget leave it, or None if it is skipped."""
        if not stage.epochs:
            return None
        network, notes, backbone = self.inputs.network, self.run.notes, not self.inputs.on_features
        untouched = copied_weights(network, backbone) if hooks["start_stage"].hooks else {}
        prior = self.run.prior.state_dict()
        seed_everything(self.run.seed, stage.name, "start")
        budget, started, fitted = self.run.budget, time.perf_counter(), None
        # To decide, a plugin may ask for the labels.
        asked = budget.affords_labels(stage)
        decision = stage_start.decided(self._context(stage, hooks), hooks) if asked else stage
        if isinstance(decision, Stage):
            spent = time.perf_counter() - started
            fitted = budget.fitted(decision, [x.stage for x in later], spent) if asked else None
            if fitted is None and stage.name == SOURCE:
                raise InputError("--budget leaves no time to train the source model. Raise it.")
            if fitted is not decision:
                how = "shortened" if fitted else "left no time for"
                notes.say(f"The budget {how} {stage.name}.")
        elif decision and not stage.optional:
            notes.say(f"Skipped {stage.name}: {decision}.")
        if fitted is None and untouched:  # A hook may have prepared the network for it.
            load_weights(network, untouched)
            self.run.prior.undo_assumption(prior)
        return fitted

    def _run_epoch(
        self, learner: Learner, batches: Batches, labels: PseudoLabels | None
    ) -> tuple[dict[str, float], dict[str, float]]:
        """The means of its losses, and of the hooks' figures."""
        stage, epoch, count = learner.plan.stage, self._state.epoch, batches.per_epoch
        indices, losses, figures = range(epoch * count, (epoch + 1) * count), Means(), Means()
        # Reading a loss makes the host wait for a GPU.
        every = 1 if self.inputs.runtime.device.type == "cpu" else _STEPS_BETWEEN_CHECKS_ON_A_GPU
        title, detail = f"{stage.name} {epoch + 1}/{stage.epochs}", ""
        with self.inputs.reporter.task(title, batches.images * count) as advance:
            for index, drawn in zip(indices, batches.drawn(indices), strict=True):
                if labels and self.run.arrival is not None:
                    rows, target = drawn.batches["target"].rows, self.run.domains["target"]
                    self.observer.predicted_online(rows, online.predicted(learner, target, rows))
                terms, more = learner.step(index, drawn, labels)
                losses.add(terms)
                figures.add(more.items())
                self.profiler.step()
                if (indices[-1] - index) % every == 0:
                    when = f"epoch {epoch + 1} of {stage.name}"
                    detail = _checked(losses.read(), learner.term_owners, when)
                    if self.run.budget.is_spent(stage):
                        break
                advance(batches.images, detail)
                if self.validation.is_due(index + 1, count * stage.epochs):
                    learner.pause()
                    self.validation.validate(self.inputs)
        return losses.read(), figures.read()

    @torch.no_grad()
    def _finish(self, context: TrainingContext, hooks: StageHooks, labels: PseudoLabels) -> None:
        self._refresh_statistics(context)
        context.network.eval()
        hooks["finish_stage"](context=context, labels=labels)

    def _refresh_statistics(self, context: TrainingContext) -> bool:
        """Whether the stage has any to refresh."""
        if layers := context.stage.refresh_statistics and context.plan().learning_statistics:
            target = self.run.domains["target"]
            pixels = target.cache.peek(target.rows[target.sample(_STATISTICS_SAMPLE)])
            self.inputs.runtime.with_own_statistics(context.network, pixels, layers, keep=True)
        return bool(layers)

    def _examine(self, stage: Stage, later: Sequence[Planned], learnt: bool) -> Health:
        """The epoch's one eval pass, which serves the guard, the metrics and the next labels."""
        state = self._state
        # A stage's last pass may become the run's predictions, which must be the saved model's.
        last = state.epoch == stage.epochs
        if last and any(each.stage.on_features for each in later):
            self.inputs = plain_inputs(self.inputs, on_features=True)
        self.target = self.inputs.evaluate(self.run.domains["target"], exact=last)
        share = 1 if stage.batch_statistics is None else stage.batch_statistics
        early_statistics = last and set(state.finished) <= {SOURCE} and not learnt and share < 1
        when = f"epoch {state.epoch} of {stage.name}"
        return self.guard.examine(self.target, when, early_statistics)

    def _context(
        self, stage: Stage, hooks: StageHooks, modules: Mapping[str, nn.Module] | None = None
    ) -> TrainingContext:
        run, network, state = self.run, self.inputs.network, self._state
        unseen = Outputs(torch.empty(0, network.feature_width), torch.empty(0, run.setup.classes))
        return TrainingContext(
            *(run, self.inputs, hooks, run.setup, stage, state.epoch, network),
            target=self.target or unseen,
            finished=tuple(state.finished),
            modules=modules or {},
        )

    def _snapshot(self, learner: Learner) -> dict[str, Any]:
        target, owners = self.target, self._owners()
        return {name: owner.state_dict() for name, owner in owners.items()} | {
            "state": vars(self._state),
            "notes": self.run.notes.said,
            "learner": learner.state_dict(),
            "target": target and (target.features, target.logits, target.backbone),
            "plugins": {hook.plugin: kept for kept, hook in self.composition["state"]()},
        }

    def _restore(self, snapshot: Mapping[str, Any]) -> str:
        """Returns the name of the stage that was running."""
        for name, owner in self._owners().items():
            owner.load_state_dict(snapshot[name])
        self._state, self.run.notes.said = TrainerState(**snapshot["state"]), snapshot["notes"]
        self.inputs = plain_inputs(self.inputs, on_features=False)
        self.target = snapshot["target"] and Outputs(*snapshot["target"])
        for kept, hook in self.composition["state"]():
            kept.update(snapshot["plugins"].get(hook.plugin, {}))
        return snapshot["state"]["stage"]["name"]

    def _owners(self) -> dict[str, Any]:
        owners = self.inputs.network, self.guard, self.run.prior, self.validation
        return dict(zip(("network", "guard", "class_prior", "validation"), owners, strict=True))


def _checked(losses: Mapping[str, float], owners: Mapping[str, str], when: str) -> str:
    """The losses as a line of progress, if all are finite."""
    for name, loss in losses.items():
        if not math.isfinite(loss):
            owner = owners[name]
            raise Failure(
                f"the term {name} from the losses hook of {owner} became {loss}, in {when}"
            )
    return "  ".join(f"{name} {loss:.3f}" for name, loss in losses.items())

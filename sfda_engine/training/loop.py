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
from sfda_engine.functional import entropy, unknown_threshold
from sfda_engine.hookspecs import SOURCE
from sfda_engine.model.network import PARTS, Outputs
from sfda_engine.plugin.composition import Composition, Hook
from sfda_engine.progress import Reporter
from sfda_engine.training import guard, validation
from sfda_engine.training.context import Context, PseudoLabels
from sfda_engine.training.iteration import Iterations, Totals
from sfda_engine.training.passes import Passes
from sfda_engine.training.planning import Planned
from sfda_engine.training.sampling import batch_size, seed_everything
from sfda_engine.training.stage import Role, Setup, Stage

_SECONDS_BETWEEN_CHECKS = 0.25


class Observer(Protocol):
    """Scores and records a run. Nothing flows back from it into training."""

    def source_ready(self, target: Outputs | None) -> None: ...

    def epoch_done(self, record: dict[str, Any], target: Outputs | None) -> None: ...

    def stage_done(self, stage: Stage, target: Outputs) -> None: ...

    def may_save(self, trainer: "Trainer") -> None: ...


@dataclass
class Position:
    """How far a run has come. With the network and the plugins' state, it is all that resumes.

    Attributes:
        stage: The running stage as `start_stage` left it, dumped; None between stages.
        modules: The last state of every extra module, by name.
        best: The best source model so far.
        reference: What the guard remembers of the source model.
        healthy: The weights to fall back on, and `healthy_at`, when they were taken.
    """

    index: int = 0
    stage: dict[str, Any] | None = None
    epoch: int = 0
    optimizer: dict[str, list[Tensor]] = field(default_factory=dict)
    modules: dict[str, dict[str, Tensor]] = field(default_factory=dict)
    best: dict[str, Any] = field(default_factory=dict)
    reference: dict[str, Tensor] | None = None
    healthy: dict[str, Tensor] = field(default_factory=dict)
    healthy_at: str | None = None
    ailment: str | None = None
    skipped: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Outcome:
    verdict: str
    reason: str
    target: Outputs | None
    source_accuracy: float | None


class Breakdown(Exception):
    """Training cannot usefully go on."""


@dataclass
class Trainer:
    """Attributes:
    domains: By role. The target has no labels; `validation` may stand for a held-out tenth.
    given_logits: Another model's outputs for the target, which stand for the source model's.
    """

    plan: Sequence[Planned]
    composition: Composition
    setup: Setup
    passes: Passes
    domains: Mapping[str, Domain]
    seed: int
    observer: Observer
    reporter: Reporter
    given_logits: Tensor | None = None
    position: Position = field(default_factory=Position)
    target: Outputs | None = None

    def run(self) -> Outcome:
        position = self.position
        try:
            for planned in self.plan[position.index :]:
                if planned.stage.name != SOURCE:
                    self._meet_target()
                self._run_stage(planned)
                position.index, position.stage, position.epoch = position.index + 1, None, 0
                position.optimizer = {}
            self._meet_target()
        except Breakdown as breakdown:
            if position.reference is None:
                raise InputError(
                    f"source training broke down: {breakdown}. Lower source.learning_rate."
                ) from None
            position.ailment = f"Stopped: {breakdown}"
        return self._outcome()

    def state_dict(self) -> dict[str, Any]:
        return {
            "position": vars(self.position),
            "network": self.passes.network.state_dict(),
            "target": self.target and (self.target.features, self.target.logits),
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
        if self.position.reference is not None:
            return
        if "target" in self.domains:
            self.passes.use_features(self.setup.depth == "head")
            self.target = self.passes.evaluate(self.domains["target"])
            if self.given_logits is not None:
                self.target = Outputs(self.target.features, self.given_logits)
            if not self.target.logits.isfinite().all():
                raise InputError("the model's outputs are not finite. Check --mean and --std.")
        self.observer.source_ready(self.target)
        self.position.reference = guard.reference(self.target) if self.target else {}
        self.position.healthy = validation.moving_weights(self.passes)

    def _run_stage(self, planned: Planned) -> None:
        position, stage = self.position, planned.stage
        hooks = self.composition.in_stage(stage.name, planned.plugins)
        if position.stage is None:
            started = self._start(stage, hooks["start_stage"])
            if started is None:
                return
            position.stage = started.model_dump()
        stage = Stage.model_validate(position.stage)
        self.passes.use_features(stage.depth == "head")
        if stage.name != SOURCE and not self.passes.on_features:
            position.healthy = validation.moving_weights(self.passes) | position.healthy
        modules = self._modules(stage, hooks["modules"])
        domains, held = dict(self.domains), None
        if stage.validate_source and (held := domains.get("validation")) is None:
            domains["source"], held = validation.hold_out(domains["source"], self.seed)
        steps = Iterations(stage, self.setup, self.passes, domains, modules, hooks, self.seed)
        steps.optimizer.state = position.optimizer

        while position.epoch < stage.epochs:
            started_at = time.perf_counter()
            seed_everything(self.seed, stage.name, position.epoch)
            labels = self._pseudo_labels(stage, modules, hooks["pseudo_labels"])
            totals = self._run_epoch(stage, steps, labels, held)
            position.epoch += 1
            figures = totals.means("figures")
            health = self._examine(stage)
            with torch.no_grad():
                for hook in hooks["after_epoch"]:
                    figures |= hook(context=self._context(stage, modules)) or {}
            if held and position.best:
                figures["source_accuracy"] = position.best["accuracy"]
            record = {"stage": stage.name, "epoch": position.epoch, "epochs": stage.epochs}
            record |= {"seconds": time.perf_counter() - started_at}
            record |= {
                "losses": totals.means("losses"),
                **figures,
                **(health.figures if health else {}),
            }
            self.observer.epoch_done(record, self.target)
            if health and health.collapse:
                raise Breakdown(f"{health.collapse}, in epoch {position.epoch} of {stage.name}")
            position.modules |= {name: module.state_dict() for name, module in modules.items()}
            self.observer.may_save(self)

        if position.ailment:
            raise Breakdown(f"{position.ailment}, at the end of {stage.name}")
        if held and position.best:
            self.passes.network.load_state_dict(position.best.pop("weights"), strict=False)
        if self.target and stage.trains:
            self.observer.stage_done(stage, self.target)

    def _start(self, stage: Stage, hooks: list[Hook]) -> Stage | None:
        if not stage.epochs:
            return None
        seed_everything(self.seed, stage.name, "start")
        for hook in hooks:
            with torch.no_grad():
                decision = hook(context=self._context(stage, {}))
            if isinstance(decision, str):
                self.reporter.say(f"Skipping {stage.name}: {decision}")
                self.position.skipped.append(decision)
                return None
            stage = decision or stage
        return stage

    def _modules(self, stage: Stage, hooks: list[Hook]) -> dict[str, nn.Module]:
        seed_everything(self.seed, stage.name, "modules")
        modules: dict[str, nn.Module] = {}
        for hook in hooks:
            for name, module in hook(context=self._context(stage, {})).items():
                if name in modules or name in PARTS:
                    raise hook.fault(f"the module name {name} is taken")
                modules[name] = module.to(self.passes.runtime.device)
                if name in self.position.modules:
                    module.load_state_dict(self.position.modules[name])
        return modules

    def _context(self, stage: Stage, modules: Mapping[str, nn.Module]) -> Context:
        def evaluate(role: Role) -> tuple[Outputs, Tensor]:
            domain = self.domains[role]
            if domain.labels is None:
                raise ValueError(f"{role} has no labels")
            return self.passes.evaluate(domain), domain.labels.to(self.passes.runtime.device)

        network, epoch = self.passes.network, self.position.epoch
        unseen = Outputs(torch.empty(0, network.feature_width), torch.empty(0, network.class_count))
        return Context(self.setup, network, stage, epoch, self.target or unseen, modules, evaluate)

    @torch.no_grad()
    def _pseudo_labels(
        self, stage: Stage, modules: Mapping[str, nn.Module], hooks: list[Hook]
    ) -> PseudoLabels | None:
        if self.target is None:
            return None
        probabilities = self.target.probabilities
        threshold = unknown_threshold(probabilities) if self.setup.open_set else math.inf
        labels = PseudoLabels(probabilities, (entropy(probabilities) <= threshold).float())
        for hook in hooks:
            labels = hook(context=self._context(stage, modules), labels=labels)
            if not isinstance(labels, PseudoLabels):
                raise hook.fault(f"must return PseudoLabels, not {type(labels).__name__}")
            shapes = tuple(labels.probabilities.shape), tuple(labels.weights.shape)
            if shapes != (expected := (tuple(probabilities.shape), (len(probabilities),))):
                raise hook.fault(f"returned the shapes {shapes}, not {expected}")
        return labels

    def _run_epoch(
        self, stage: Stage, steps: Iterations, labels: PseudoLabels | None, held: Domain | None
    ) -> Totals:
        totals, epoch = Totals(), self.position.epoch
        images = sum(batch_size(stage, stream) for stream in stage.streams.values())
        first, last = epoch * steps.per_epoch, (epoch + 1) * steps.per_epoch - 1
        checked, detail = time.perf_counter(), ""
        steps.reset_modes()
        title = f"{stage.name} {epoch + 1}/{stage.epochs}"
        with self.reporter.task(title, images * steps.per_epoch) as advance:
            for index in range(first, last + 1):
                steps.run(index, labels, totals)
                # Reading a loss waits for the device, so it is not done at every step.
                if index == last or time.perf_counter() - checked > _SECONDS_BETWEEN_CHECKS:
                    checked, losses = time.perf_counter(), totals.means("losses")
                    for name, value in losses.items():
                        if not math.isfinite(value):
                            raise Breakdown(
                                f"the term {name} from the losses hook of {steps.term_owners[name]}"
                                f" became {value}, in epoch {epoch + 1} of {stage.name}"
                            )
                    detail = "  ".join(f"{name} {value:.3f}" for name, value in losses.items())
                advance(images, detail)
                if held and validation.is_due(index + 1, steps.total):
                    validation.validate(self.passes, held, self.position.best)
                    steps.reset_modes()
        return totals

    def _examine(self, stage: Stage) -> guard.Health | None:
        """The epoch's one eval pass, which serves the guard, the metrics and the next labels."""
        position = self.position
        if not position.reference or not stage.trains:
            return None
        # A stage's last pass may become the run's predictions, which must be the saved model's.
        self.target = self.passes.evaluate(self.domains["target"], position.epoch == stage.epochs)
        health = guard.judge(position.reference, self.target)
        position.ailment = health.ailment
        if health.ailment is None:
            position.healthy |= validation.moving_weights(self.passes)
            position.healthy_at = f"epoch {position.epoch} of {stage.name}"
        return health

    def _outcome(self) -> Outcome:
        position = self.position
        if position.ailment:
            self.passes.network.load_state_dict(position.healthy, strict=False)
            self.passes.use_features(False)
            self.passes.use_features(self.setup.depth == "head")
            kept = (
                f"the model of {position.healthy_at}" if position.healthy_at else "the source model"
            )
            verdict = "stopped_early" if position.healthy_at else "kept_source"
            reason = f"{position.ailment}. Kept {kept}."
        elif position.healthy_at:
            verdict, reason = "adapted", "Training ran to its end, and the guard saw no collapse."
        else:
            verdict = "kept_source"
            reason = f"Nothing was adapted{': ' + position.skipped[0] if position.skipped else ''}."
        if (
            self.target
            and verdict != "adapted"
            and (position.ailment or self.given_logits is not None)
        ):
            self.target = self.passes.evaluate(self.domains["target"])
        return Outcome(verdict, reason, self.target, position.best.get("accuracy"))

"""One iteration: each phase's forward pass, backward pass and update. It loads nothing."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from sfda_engine import ranks
from sfda_engine.errors import some, unknown
from sfda_engine.hooks.setup import Setup
from sfda_engine.hooks.stage import Phase
from sfda_engine.hooks.step import Step
from sfda_engine.hooks.values import Batch, Mode, Outputs, Parameter, PseudoLabels
from sfda_engine.model.feature_maps import feature_maps
from sfda_engine.model.modes import in_mode
from sfda_engine.model.network import load_weights
from sfda_engine.model.other_weights import Adapters, MovingAverage, with_weights
from sfda_engine.plugin.composition import StageHooks
from sfda_engine.training.batches import Drawn
from sfda_engine.training.class_prior import ClassPrior
from sfda_engine.training.inputs import PixelInputs, View
from sfda_engine.training.optimizer import Optimizer
from sfda_engine.training.plan import StagePlan


@dataclass
class Learner:
    """Takes a stage's steps, and owns its optimiser and teacher."""

    plan: StagePlan
    setup: Setup
    inputs: PixelInputs
    hooks: StageHooks
    modules: Mapping[str, nn.Module]
    adapters: Adapters
    prior: ClassPrior
    per_epoch: int
    term_owners: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        plan, stage = self.plan, self.plan.stage
        self._optimizer, self.teacher = Optimizer(stage.optimizer), None
        if stage.teacher is not None:
            moving = {p.value for p in plan.parameters} | {*self.adapters.adapted.values()}
            moving |= {value for layer in plan.learning_statistics for value in layer.buffers()}  # type: ignore[misc]
            names = (k for k, v in plan.network.state_dict(keep_vars=True).items() if v in moving)
            self.teacher = MovingAverage(plan.network, names, stage.teacher)
        self._phase: Phase | None = None
        self._stepped: list[Parameter] = []

    def state_dict(self) -> dict[str, Any]:
        return {
            "optimizer": self._optimizer.state,
            "teacher": self.teacher and self.teacher.weights,
            "adapters": self.adapters.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._optimizer.state = state["optimizer"]
        if self.adapters:
            self.adapters.load_state_dict(state["adapters"])
        if self.teacher:
            self.teacher.weights = state["teacher"]

    def pause(self, last: bool = False) -> None:
        """Leave in the network all that it has learnt, so that it can be evaluated and saved."""
        self._phase = None
        self.adapters.merge()
        if last and self.teacher and self.plan.stage.keep_teacher:
            load_weights(self.plan.network, self.teacher.weights)

    def step(
        self, index: int, drawn: Drawn, labels: PseudoLabels | None
    ) -> tuple[list[tuple[str, Tensor]], dict[str, Tensor]]:
        """Every phase's loss terms, and the hooks' figures."""
        losses: list[tuple[str, Tensor]] = []
        step, stage = TrainingStep(self, index, drawn, labels), self.plan.stage
        self.plan.schedule.factor = stage.rate_factor(index, step.total)
        for phase in (each for each in stage.phases for _ in range(each.repeats)):
            if phase is not self._phase:
                self._phase, self._stepped = phase, self.plan.enter(phase)
            step.parameters = self._stepped
            self._partition(step, phase)
            terms = self._losses(step, phase)
            losses += [(name, term.detach()) for name, term in terms.items()]
            if learning := [term for term in terms.values() if term.requires_grad]:
                sum(learning[1:], learning[0]).backward()
                self._update(step, phase)
        with torch.no_grad():
            if self.teacher:
                self.teacher.update(self.adapters.weights())
            self.hooks["after_step"](step=step)
        return losses, step.figures

    @torch.no_grad()
    def _partition(self, step: Step, phase: Phase) -> None:
        if not (partition := self.hooks["partition_parameters", phase.name]).hooks:
            return
        by_name = {parameter.name: parameter for parameter in step.parameters}
        for parameter in step.parameters:
            parameter.active = True
        for masks, hook in partition(step=step, parameters=step.parameters):
            for name, active in masks.items():
                if name not in by_name:
                    raise hook.fault(str(unknown("parameter", name, by_name)))
                parameter, shape = by_name[name], by_name[name].value.shape
                if isinstance(active, Tensor) and (active.shape, active.dtype) != (
                    shape,
                    torch.bool,
                ):
                    raise hook.fault(f"the mask of {name} must be bool, of shape {tuple(shape)}")
                if parameter.active is True or active is False:
                    parameter.active = active
                elif parameter.active is not False and active is not True:
                    parameter.active = parameter.active & active
        if not self.hooks["update_rule", phase.name]:
            for parameter in step.parameters:
                parameter.value.requires_grad = parameter.active is not False

    def _losses(self, step: Step, phase: Phase) -> dict[str, Tensor]:
        terms: dict[str, Tensor] = {}
        for given, hook in self.hooks["losses", phase.name](_not_none, step=step):
            if not isinstance(given, Mapping):
                raise hook.fault("must return a dict of named scalar tensors")
            for name, term in given.items():
                if not isinstance(term, Tensor) or term.ndim:
                    found = tuple(term.shape) if isinstance(term, Tensor) else type(term).__name__
                    raise hook.fault(f"the term {name} must be a scalar tensor, not {found}")
                if name in terms:
                    raise hook.fault(f"another plugin also gives a term called {name}")
                terms[name], self.term_owners[name] = term, hook.plugin
        return terms

    @torch.no_grad()
    def _update(self, step: TrainingStep, phase: Phase) -> None:
        moved = [parameter for parameter in step.parameters if parameter.value.grad is not None]
        ranks.average_gradients([parameter.gradient for parameter in moved])
        rule = self.hooks["update_rule", phase.name]
        rule(otherwise=lambda: self._optimizer.step(moved), step=step, parameters=moved)
        for parameter in moved:
            parameter.value.grad = None
        step.forget_passes()


def _not_none(answer: Any) -> dict[str, Any]:
    if answer.value is None:
        raise answer.hook.fault("must return a dict of named scalar tensors")
    return {}


class TrainingStep(Step):
    def __init__(
        self, learner: Learner, index: int, drawn: Drawn, labels: PseudoLabels | None
    ) -> None:
        self.setup, self.stage, self.modules = learner.setup, learner.plan.stage, learner.modules
        self.index, self.epoch = index, index // learner.per_epoch
        self.total, self.figures = learner.per_epoch * self.stage.epochs, {}
        self.parameters: Sequence[Parameter] = ()
        self._learner, self._drawn, self._labels = learner, drawn, labels
        self._passes: dict[tuple, tuple[Tensor, Outputs]] = {}

    @property
    def class_prior(self) -> Tensor:
        return self._learner.prior.read()

    @property
    def pseudo_labels(self) -> PseudoLabels:
        assert self._labels is not None
        rows = self.batch().rows
        return PseudoLabels(self._labels.probabilities[rows], self._labels.weights[rows])

    def batch(self, stream: str = "target") -> Batch:
        return self._drawn.batches[stream]

    def forward(
        self,
        inputs: Tensor | None = None,
        mode: Mode = "train",
        weights: Mapping[str, Tensor] | None = None,
    ) -> Outputs:
        inputs = self.batch().inputs if inputs is None else inputs
        if weights:
            if strangers := weights.keys() - {parameter.name for parameter in self.parameters}:
                raise ValueError(f"this phase does not train {some(sorted(strangers))}")
            parts = nn.ModuleDict(self._learner.plan.parts)
            return with_weights(parts, weights, lambda: self._run(inputs, mode, None))
        key = (id(inputs), mode, torch.is_grad_enabled())
        if key not in self._passes:  # Holding `inputs` keeps its id from being reused.
            self._passes[key] = inputs, self._run(inputs, mode, None)
        return self._passes[key][1]

    @torch.no_grad()
    def teacher(self, inputs: Tensor | None = None, mode: Mode = "eval") -> Outputs:
        if not (teacher := self._learner.teacher):
            raise ValueError("this stage has no teacher. Give its Stage one: teacher=0.99")
        return self._run(self.batch().inputs if inputs is None else inputs, mode, teacher.weights)

    def gradients(self, loss: Tensor) -> dict[str, Tensor]:
        live = {p.name: p.value for p in self.parameters if p.value.requires_grad}
        found = torch.autograd.grad(loss, list(live.values()), retain_graph=True, allow_unused=True)
        gradients = {name: x for name, x in zip(live, found, strict=True) if x is not None}
        ranks.average_gradients(list(gradients.values()))
        return gradients

    def forget_passes(self) -> None:
        self._passes.clear()

    def _run(self, inputs: Tensor, mode: Mode, weights: Mapping[str, Tensor] | None) -> Outputs:
        learner, network = self._learner, self._learner.plan.network
        view = next((each for each in self._drawn.views if each.inputs is inputs), View(inputs))

        def run() -> Outputs:
            watching = feature_maps(network, self.stage.feature_maps, len(inputs))
            with in_mode(network, mode, self.index), watching as maps:
                encoded = learner.inputs.backbone(view)
                features = network.neck(encoded)
                return Outputs(features, network.classifier(features), encoded, maps)

        return with_weights(network, weights or learner.adapters.weights(), run)

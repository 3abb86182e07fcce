"""One iteration of a stage: its batches, and each phase's forward, backward and update."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from sfda_engine import ranks
from sfda_engine.data.bank import Domain
from sfda_engine.errors import InputError, unknown
from sfda_engine.model.modes import learning_layers, statistics_layers
from sfda_engine.model.network import PARTS
from sfda_engine.plugin.composition import Hook
from sfda_engine.training import sampling
from sfda_engine.training.class_prior import ClassPrior
from sfda_engine.training.context import PseudoLabels
from sfda_engine.training.optimizer import (
    Optimizer,
    Parameter,
    frozen_parameters,
    learning_statistics,
    trained_parameters,
)
from sfda_engine.training.passes import Passes
from sfda_engine.training.stage import Phase, Setup, Stage, Stream
from sfda_engine.training.step import Batch, Step


class Iterations:
    def __init__(
        self,
        stage: Stage,
        setup: Setup,
        passes: Passes,
        domains: Mapping[str, Domain],
        modules: Mapping[str, nn.Module],
        hooks: Mapping[str, list[Hook]],
        seed: int,
        prior: ClassPrior,
    ) -> None:
        self._stage, self._setup, self._passes = stage, setup, passes
        self._domains, self._modules, self._hooks = domains, modules, hooks
        self.optimizer = Optimizer(stage.optimizer)
        self.term_owners: dict[str, str] = {}

        network = passes.network
        self._parts = {**{part: network.get_submodule(part) for part in PARTS}, **modules}
        frozen = frozen_parameters(network.backbone, stage)
        if frozen and not passes.on_features:
            passes.use_prefix(frozen)
        self._trained = [*stage.trains, *modules]
        self._parameters = trained_parameters(network, modules, stage)
        self._rates = [parameter.rate for parameter in self._parameters]
        # A frozen layer must be in eval mode too, or its BatchNorm statistics would still move.
        self._learning_layers = learning_layers(network.backbone, frozen)
        share = prior.statistics_share(stage)
        self._keeping_statistics = {*statistics_layers(network)} - {
            *learning_statistics(network, stage, share)
        }
        self._prior = prior
        self._phase: Phase | None = None

        self._contents = {name: self._content(stream) for name, stream in stage.streams.items()}
        sizes = {name: len(rows) for name, (rows, _) in self._contents.items()}
        self._samplers = {
            name: sampling.Sampler(
                sizes[name], sampling.batch_size(stage, s), s.full_batches, seed, stage.name, name
            )
            for name, s in stage.streams.items()
        }
        self.per_epoch = sampling.steps_per_epoch(stage, sizes)
        self.total = self.per_epoch * stage.epochs

    def _content(self, stream: Stream) -> tuple[Tensor, Tensor | None]:
        """A stream's positions in its set, and their labels, on the host."""
        if stream.data not in self._domains:
            raise InputError(
                f"stage {self._stage.name} draws from {stream.data}, which is not given."
            )
        domain = self._domains[stream.data]
        rows = torch.arange(len(domain)) if stream.rows is None else stream.rows.cpu()
        return rows, domain.subset(rows).labels if stream.labels is None else stream.labels.cpu()

    def reset_modes(self) -> None:
        """Call after an eval pass, so that the next phase sets its modes again."""
        self._phase = None

    def run(self, index: int, labels: PseudoLabels | None, totals: "Totals") -> None:
        stage = self._stage
        factor = stage.rate_factor(index, self.total)
        for parameter, rate in zip(self._parameters, self._rates, strict=True):
            parameter.rate = rate * factor
        batches = {name: self._draw(name, index) for name in stage.streams}
        shared: dict = {}
        place = (index // self.per_epoch, index, self.total)
        step = Step(
            self._setup,
            stage,
            *place,
            self._modules,
            {},
            self._prior,
            batches,
            labels,
            self._passes,
            shared,
        )
        for phase in stage.phases:
            stepped = self._enter(phase)
            for _ in range(phase.repeats):
                self._partition(step, phase, stepped)
                terms = self._losses(step, phase)
                totals.add("losses", terms)
                if self._update(step, phase, stepped, terms):
                    shared.clear()
        with torch.no_grad():
            for hook in self._hooks["after_step"]:
                hook(step=step)
        totals.add("figures", step.figures)

    def _draw(self, name: str, index: int) -> Batch:
        stream, send = self._stage.streams[name], self._passes.runtime.send
        domain, drawn = self._domains[stream.data], self._samplers[name].batch(index)
        rows, labels = self._contents[name]
        rows = rows[drawn]
        views = [
            self._passes.inputs(domain, rows, self._stage.augment) for _ in range(stream.views)
        ]
        return Batch(send(rows), tuple(views), None if labels is None else send(labels[drawn]))

    def _enter(self, phase: Phase) -> list[Parameter]:
        """Set the modes for a phase, and return the parameters that it steps."""
        steps = self._trained if phase.steps is None else phase.steps
        stepped = [parameter for parameter in self._parameters if parameter.part in steps]
        if phase is not self._phase:
            for name, module in self._parts.items():
                learning = name in self._trained
                module.requires_grad_(False).train(learning and name != "backbone")
                for layer in self._learning_layers if learning and name == "backbone" else ():
                    if not layer.training:
                        layer.train()
            for layer in self._keeping_statistics:
                layer.eval()
            for parameter in stepped:
                parameter.active = parameter.value.requires_grad = True
            self._phase = phase
        return stepped

    def _firing(self, name: str, phase: Phase) -> list[Hook]:
        return [hook for hook in self._hooks[name] if hook.phase == phase.name]

    @torch.no_grad()
    def _partition(self, step: Step, phase: Phase, stepped: list[Parameter]) -> None:
        hooks = self._firing("partition_parameters", phase)
        if not hooks:
            return
        by_name = {parameter.name: parameter for parameter in stepped}
        for parameter in stepped:
            parameter.active = True
        for hook in hooks:
            for name, active in hook(step=step, parameters=stepped).items():
                if name not in by_name:
                    raise hook.fault(str(unknown("parameter", name, by_name)))
                parameter = by_name[name]
                shape = parameter.value.shape
                if isinstance(active, Tensor) and (active.shape, active.dtype) != (
                    shape,
                    torch.bool,
                ):
                    raise hook.fault(f"the mask of {name} must be bool, of shape {tuple(shape)}")
                if parameter.active is True or active is False:
                    parameter.active = active
                elif parameter.active is not False and active is not True:
                    parameter.active = parameter.active & active
        if not self._firing("update_rule", phase):
            for parameter in stepped:
                parameter.value.requires_grad = parameter.active is not False

    def _losses(self, step: Step, phase: Phase) -> dict[str, Tensor]:
        terms: dict[str, Tensor] = {}
        for hook in self._firing("losses", phase):
            given = hook(step=step)
            if not isinstance(given, Mapping):
                raise hook.fault("must return a dict of named scalar tensors")
            for name, term in given.items():
                if not isinstance(term, Tensor) or term.ndim:
                    found = tuple(term.shape) if isinstance(term, Tensor) else type(term).__name__
                    raise hook.fault(f"the term {name} must be a scalar tensor, not {found}")
                if name in terms:
                    raise hook.fault(f"another plugin also gives a term called {name}")
                terms[name] = term
                self.term_owners[name] = hook.plugin
        return terms

    def _update(
        self, step: Step, phase: Phase, stepped: list[Parameter], terms: dict[str, Tensor]
    ) -> bool:
        learning = [term for term in terms.values() if term.requires_grad]
        if not learning:
            return False
        sum(learning[1:], learning[0]).backward()
        moved = [parameter for parameter in stepped if parameter.value.grad is not None]
        with torch.no_grad():
            ranks.average_gradients([parameter.gradient for parameter in moved])
            if rules := self._firing("update_rule", phase):
                rules[0](step=step, parameters=moved)
            else:
                self.optimizer.step(moved)
        for parameter in moved:
            parameter.value.grad = None
        return True


class Totals:
    """An epoch's running means. They stay on the device until they are read."""

    def __init__(self) -> None:
        self._sums: dict[str, dict[str, tuple[Tensor, int]]] = {"losses": {}, "figures": {}}

    def add(self, kind: str, values: Mapping[str, Tensor]) -> None:
        sums = self._sums[kind]
        for name, value in values.items():
            value = torch.as_tensor(value).detach()
            total, count = sums.get(name, (0, 0))
            sums[name] = total + value, count + 1

    def means(self, kind: str) -> dict[str, float]:
        return {name: float(total) / count for name, (total, count) in self._sums[kind].items()}

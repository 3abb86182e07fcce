"""What stays the same throughout a run, and what hooks see of it between steps."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn

from sfda_engine.data.image_cache import Domain
from sfda_engine.functional import entropy, unknown_threshold
from sfda_engine.hooks.context import Context
from sfda_engine.hooks.setup import Setup
from sfda_engine.hooks.stage import Role, Stage
from sfda_engine.hooks.values import Outputs, Parameter, PseudoLabels
from sfda_engine.model.modes import statistics_layers
from sfda_engine.model.network import Network
from sfda_engine.plugin.calls import Answer
from sfda_engine.plugin.composition import StageHooks
from sfda_engine.progress import Notes
from sfda_engine.training.budget import Budget
from sfda_engine.training.class_prior import ClassPrior
from sfda_engine.training.inputs import PixelInputs
from sfda_engine.training.plan import StagePlan


@dataclass(frozen=True)
class Run:
    """Attributes:
    domains: By role. The target has no labels; `validation` may stand for a held-out tenth.
    given_logits: Another model's outputs for the target, which stand for the source model's.
    guide: The guide's features, by role.
    arrival: Online, the (n,) order in which the target's images come.
    """

    setup: Setup
    domains: Mapping[str, Domain]
    seed: int
    budget: Budget
    prior: ClassPrior
    notes: Notes
    given_logits: Tensor | None = None
    guide: Mapping[str, Tensor] = field(default_factory=dict)
    guide_scores: Tensor | None = None
    arrival: Tensor | None = None


@dataclass(frozen=True)
class TrainingContext(Context):
    _run: Run
    _inputs: PixelInputs
    _hooks: StageHooks
    setup: Setup
    stage: Stage
    epoch: int
    network: Network
    target: Outputs
    finished: Sequence[str]
    modules: Mapping[str, nn.Module] = field(default_factory=dict)

    def guide_features(self, role: Role) -> Tensor | None:
        return self._run.guide.get(role)

    @property
    def guide_scores(self) -> Tensor | None:
        return self._run.guide_scores

    @property
    def class_prior(self) -> Tensor:
        return self._run.prior.read()

    @property
    def prior_settled(self) -> bool:
        return self._run.prior.given or self._run.prior.assumed

    def assume_prior(self, shares: Tensor) -> None:
        self._run.prior.assume(shares)

    @property
    def narrow(self) -> bool:
        return self._run.prior.narrow

    @property
    def blank(self) -> Tensor:
        return self._inputs.runtime.send(self._run.domains["target"].blank())

    def say(self, note: str) -> None:
        self._run.notes.say(note)

    def affords(self, stage: Stage) -> bool:
        return self._run.budget.affords(stage)

    def sample(self, count: int) -> Tensor:
        return self._inputs.runtime.send(self._run.domains["target"].sample(count))

    def plan(self, adapted: frozenset[nn.Parameter] = frozenset()) -> StagePlan:
        share = self._run.prior.statistics_share(self.stage)
        return StagePlan.of(self.stage, self.network, share, self.modules, adapted)

    def parameters(self) -> list[Parameter]:
        return self.plan().parameters

    def backbone_features(self) -> Tensor:
        if self.target.backbone is not None:
            return self.target.backbone.float()
        return self._inputs.features(self._run.domains["target"])

    def evaluate(self, role: Role) -> tuple[Outputs, Tensor]:
        domain = self._run.domains[role]
        if domain.labels is None:
            raise ValueError(f"{role} has no labels")
        outputs = self._inputs.evaluate(domain)
        encoded = self._inputs.features(domain) if outputs.backbone is None else outputs.backbone
        return replace(outputs, backbone=encoded.float()), self._inputs.runtime.send(domain.labels)

    def with_own_statistics(self, count: int | Tensor) -> Tensor:
        target, everywhere = self._run.domains["target"], self.stage.batch_statistics is None
        rows = count.cpu() if isinstance(count, Tensor) else torch.arange(len(target))[:count]
        layers = statistics_layers(self.network) if everywhere else self.plan().learning_statistics
        pixels = target.cache.peek(target.rows[rows])
        return self._inputs.runtime.with_own_statistics(self.network, pixels, layers, keep=False)

    @torch.no_grad()
    def pseudo_labels(self, stage: Stage | None = None) -> PseudoLabels:
        probabilities = self.target.probabilities
        threshold = unknown_threshold(probabilities) if self.setup.open_set else torch.inf
        own = PseudoLabels(probabilities, (entropy(probabilities) <= threshold).float())

        def checked(answer: Answer) -> dict[str, PseudoLabels]:
            labels, hook = answer
            if not isinstance(labels, PseudoLabels):
                raise hook.fault(f"must return PseudoLabels, not {type(labels).__name__}")
            shapes = tuple(labels.probabilities.shape), tuple(labels.weights.shape)
            if shapes != (expected := (tuple(probabilities.shape), (len(probabilities),))):
                raise hook.fault(f"returned the shapes {shapes}, not {expected}")
            return {"labels": labels}

        context = replace(self, stage=stage or self.stage)
        answers = self._hooks["pseudo_labels"](checked, context=context, labels=own)
        return checked(answers[-1])["labels"] if answers else own

"""Following a run from outside: its scores, its lines of metrics and its snapshots."""

import copy
import json
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from sfda_engine.files import write_atomically
from sfda_engine.functional import unknown_threshold
from sfda_engine.hooks.setup import Setup
from sfda_engine.hooks.stage import Stage
from sfda_engine.hooks.values import Outputs, PseudoLabels
from sfda_engine.model.network import Model, combine, decide
from sfda_engine.model.storage import save_model
from sfda_engine.plugin.calls import Caller
from sfda_engine.progress import Reporter
from sfda_engine.results.folder import RunFolder
from sfda_engine.results.scores import Scored, accuracy
from sfda_engine.training import health
from sfda_engine.training.loop import Evaluate, Trainer

_MAPPED_IMAGES = 400
"""Enough to show clusters, and quick to lay out. Rows are in no order, so the first will do."""


@dataclass
class Findings:
    """`before` and `after` hold (n, classes) logits for each scored set, by its role.

    `online` holds those that the target's images got as they came. `features_before` and `features`
    are those of its first images.
    """

    before: dict[str, Tensor] = field(default_factory=dict)
    after: dict[str, Tensor] = field(default_factory=dict)
    online: Tensor | None = None
    features_before: Tensor | None = None
    features: Tensor | None = None
    guide_scores: Tensor | None = None
    history: list[dict[str, Any]] = field(default_factory=list)
    stages: list[dict[str, Any]] = field(default_factory=list)
    seconds: dict[str, float] = field(default_factory=dict)
    verdict: str = ""
    reason: str = ""
    guard_warning: str | None = None
    labeled_images: int = 0
    source_accuracy: float | None = None


def threshold_for(logits: Mapping[str, Tensor], open_set: bool) -> float | None:
    """An open-set threshold always comes from the target, whichever set it is applied to."""
    return unknown_threshold(logits["target"].softmax(dim=1)) if open_set else None


def merge(members: Sequence[Findings]) -> Findings:
    """What an ensemble found, from what its members did."""
    first = members[0]
    if len(members) == 1:
        return first
    verdicts = {member.verdict for member in members}
    numbered = list(enumerate(members, start=1))
    return Findings(
        before={role: combine([m.before[role] for m in members]) for role in first.before},
        after={role: combine([m.after[role] for m in members]) for role in first.after},
        online=combine(online)
        if (online := [m.online for m in members if m.online is not None])
        else None,
        features_before=first.features_before,
        features=first.features,
        guide_scores=first.guide_scores,
        labeled_images=first.labeled_images,
        guard_warning=next(filter(None, (member.guard_warning for member in members)), None),
        history=[{"member": n, **record} for n, m in numbered for record in m.history],
        seconds={
            step: sum(m.seconds.get(step, 0) for m in members)
            for member in members
            for step in member.seconds
        },
        verdict=next(v for v in ("stopped_early", "adapted", "kept_source") if v in verdicts),
        reason=" ".join(f"Source {n}: {member.reason}" for n, member in numbered),
    )


def write_metrics(folder: RunFolder, history: Sequence[Mapping[str, Any]]) -> None:
    write_atomically(folder.metrics, "".join(f"{json.dumps(record)}\n" for record in history))


class Recorder:
    """It owns the run's `found` scores. The trainer lends it the eval passes that those need."""

    def __init__(
        self,
        folder: RunFolder,
        model: Model,
        scored: Mapping[str, Scored],
        setup: Setup,
        reporter: Reporter,
        log: Caller,
    ) -> None:
        self._folder, self._model, self._scored = folder, model, scored
        self._setup, self._reporter, self._log = setup, reporter, log
        self._found = Findings()
        self._pseudo_label_accuracy: float | None = None
        self._clock = time.perf_counter()

    def state_dict(self) -> dict[str, Any]:
        return vars(self._found)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._found = Findings(**state)
        for logits in (self._found.before, self._found.after):
            logits.update({role: each.cpu() for role, each in logits.items()})
        last = self._found.history[-1]
        self._reporter.say(f"Resuming after epoch {last['epoch']} of {last['stage']}.")

    def source_ready(self, target: Outputs | None, evaluate: Evaluate) -> None:
        self._found.before = self._logits(target, evaluate)
        if target:
            self._found.features_before = target.features[:_MAPPED_IMAGES].cpu().clone()
            self._found.online = target.logits.cpu().clone() if self._setup.online else None
        if target and not self._setup.trained and self._folder.writes:
            save_model(self._model, self._folder.source_model)
        self._charge("scoring")

    def pseudo_labelled(self, labels: PseudoLabels) -> None:
        """Scored here, so that no hook sees a true label. Those that abstain do not count."""
        truth, given = self._scored["target"].truth, (labels.weights > 0).cpu()
        if truth is not None:
            self._pseudo_label_accuracy = accuracy(labels.classes.cpu()[given], truth[given])

    def predicted_online(self, rows: Tensor, logits: Tensor) -> None:
        assert self._found.online is not None
        self._found.online[rows.cpu()] = logits.to(self._found.online)

    def epoch_done(self, record: dict[str, Any], target: Outputs | None) -> None:
        scored = self._accuracy({"target": target.logits}, "target") if target else None
        if self._folder.writes:
            self._log(record=copy.deepcopy(record), folder=self._folder.path)
        scores = {"pseudo_label_accuracy": self._pseudo_label_accuracy, "accuracy": scored}
        record |= {name: score for name, score in scores.items() if score is not None}
        self._pseudo_label_accuracy = None
        self._found.history.append(record)
        if self._folder.writes:
            write_metrics(self._folder, self._found.history)
        self._charge(record["stage"])
        shown = {**record["losses"], **record}
        figures = [
            f"{name} {x:.4g}"
            for name, x in shown.items()
            if isinstance(x, float) and "/" not in name and name not in health.FIGURES
        ]
        self._reporter.say(
            f"{record['stage']} {record['epoch']}/{record['epochs']}: {', '.join(figures)}"
        )

    def stage_done(self, stage: Stage, target: Outputs, evaluate: Evaluate) -> None:
        self._found.after = self._logits(target, evaluate)
        role = "eval" if "eval" in self._scored else "target"
        score = self._accuracy(self._found.after, role)
        self._found.stages.append({"name": stage.name, "accuracy": score})
        self._charge("scoring")

    def findings(self, trainer: Trainer, revised: bool) -> Findings:
        """The model is `revised` if it changed after its last stage's eval pass."""
        found, target = self._found, trainer.target
        found.verdict, reason = trainer.guard.verdict()
        found.reason = " ".join([*trainer.run.notes.said, reason])
        found.guard_warning, found.guide_scores = trainer.guard.stopped, trainer.run.guide_scores
        found.labeled_images = trainer.run.setup.sizes.get("labeled_target", 0)
        if revised or found.verdict != "adapted":
            found.after = self._logits(target, trainer.inputs.evaluate)
        if found.verdict == "kept_source" and trainer.run.given_logits is not None:
            found.reason += " The saved model is the network that learnt the given outputs."
        found.features = target.features[:_MAPPED_IMAGES].cpu() if target else None
        found.source_accuracy = trainer.validation.best.get("accuracy")
        self._charge("scoring")
        return found

    def _logits(self, target: Outputs | None, evaluate: Evaluate) -> dict[str, Tensor]:
        logits = {"target": target.logits.cpu()} if target else {}
        for role in (role for role in self._scored if role != "target"):
            logits[role] = evaluate(self._scored[role].domain).logits.cpu()
        return logits

    def _accuracy(self, logits: Mapping[str, Tensor], role: str) -> float | None:
        threshold = threshold_for(logits, self._setup.open_set)
        labels = decide(logits[role].softmax(dim=1), threshold).labels
        return accuracy(labels, self._scored[role].truth)

    def _charge(self, step: str) -> None:
        """Put the time since the last charge down to `step`."""
        then, self._clock = self._clock, time.perf_counter()
        self._found.seconds[step] = self._found.seconds.get(step, 0) + self._clock - then

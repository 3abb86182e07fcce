"""Writing what a finished run leaves."""

import platform
from collections.abc import Mapping
from dataclasses import dataclass, replace
from importlib.metadata import version
from typing import Any

import safetensors.torch
from torch import Tensor

from sfda_engine.files import write_atomically
from sfda_engine.model.network import Decisions, Model, decide
from sfda_engine.model.storage import MODEL_FILE, save_model
from sfda_engine.results import scores
from sfda_engine.results.folder import RunFolder
from sfda_engine.results.predictions import Predictions
from sfda_engine.results.recorder import Findings, threshold_for, write_metrics
from sfda_engine.results.report import write_report
from sfda_engine.results.summary import Result
from sfda_engine.results.verdict import reviewed

_LIBRARIES = ("sfda-engine", "torch", "torchvision", "timm", "pillow")


@dataclass(frozen=True)
class Conclusion:
    """`scores_only` keeps the target's probabilities in place of the model and the report."""

    open_set: bool
    guide: str | None
    report: bool
    embed_photos: bool
    scores_only: bool

    def write(
        self,
        folder: RunFolder,
        model: Model,
        found: Findings,
        sets: Mapping[str, scores.Scored],
        skipped: list[dict[str, str]],
        seconds: Mapping[str, float],
    ) -> Result:
        model.unknown_threshold = threshold_for(found.after, self.open_set)
        before, after = (_decisions(each, self.open_set) for each in (found.before, found.after))
        result = _result(folder, found, sets, before, after, skipped, {**seconds, **found.seconds})
        result = replace(result, guide=self.guide)
        if target := sets.get("target"):
            others = {"guide": found.guide_scores, "online": found.online}
            predicted = {k: x.argmax(dim=1).cpu() for k, x in others.items() if x is not None}
            figures = {k: scores.accuracy(each, target.truth) for k, each in predicted.items()}
            result = replace(
                result, guide_accuracy=figures.get("guide"), online_accuracy=figures.get("online")
            )
            labels = before["target"].labels, after["target"].labels
            result = reviewed(result, *labels, model.classes)
        if self.scores_only:
            kept = {"target": found.after["target"].softmax(dim=1).half()}
            if role := result.scored_on:
                named = {"before": before[role].labels, "after": after[role].labels}
                kept |= sets[role].outcomes(named | (predicted if role == "target" else {}))
            write_atomically(folder.probabilities, safetensors.torch.save(kept))
        else:
            save_model(model, folder.path / MODEL_FILE, result.verdict)
        write_metrics(folder, found.history)
        if target:
            _predictions(model, target, after["target"]).save(folder.path / "predictions.csv")
            if self.report and not self.scores_only:
                write_report(result, found, model.labels, sets, before, after, self.embed_photos)
        result.save()
        return result


def _decisions(logits: Mapping[str, Tensor], open_set: bool) -> dict[str, Decisions]:
    threshold = threshold_for(logits, open_set)
    return {role: decide(each.softmax(dim=1), threshold) for role, each in logits.items()}


def _predictions(model: Model, target: scores.Scored, decided: Decisions) -> Predictions:
    listed, names = target.domain.rows.argsort(), target.names
    return Predictions(
        paths=[names[row] for row in listed.tolist()],
        labels=[model.labels[index] for index in decided.labels[listed].tolist()],
        confidence=decided.confidence[listed].tolist(),
        classes=model.classes,
    )


def _result(
    folder: RunFolder,
    found: Findings,
    sets: Mapping[str, scores.Scored],
    before: Mapping[str, Decisions],
    after: Mapping[str, Decisions],
    skipped: list[dict[str, str]],
    seconds: dict[str, float],
) -> Result:
    figures: dict = dict.fromkeys(
        f"{name}_{when}"
        for name in ("accuracy", "mean_class_accuracy", "confidence")
        for when in ("before", "after")
    )
    figures |= {"change": None, "changed_share": None}
    role = next((r for r in ("eval", "target") if r in sets and sets[r].truth is not None), None)
    adapting = "target" in sets
    for when, decided in {"before": before, "after": after}.items():
        if role and (adapting or when == "after"):
            labels, truth = decided[role].labels, sets[role].truth
            figures[f"accuracy_{when}"] = scores.accuracy(labels, truth)
            figures[f"mean_class_accuracy_{when}"] = scores.mean_class_accuracy(labels, truth)
        if adapting:
            figures[f"confidence_{when}"] = decided["target"].confidence.mean().item()
    if adapting:
        changed = before["target"].labels != after["target"].labels
        figures["changed_share"] = 100 * changed.double().mean().item()
        if role and (truth := sets[role].truth) is not None:
            figures["change"] = scores.paired_change(before[role].labels, after[role].labels, truth)
    seconds = {**({"adapt": 0.0} if adapting else {}), **seconds}
    return Result(
        folder=folder.path,
        verdict=found.verdict if adapting else "trained",
        reason=found.reason if adapting else "The source model is ready to adapt.",
        guide=None,
        labeled_images=found.labeled_images,
        guard_warning=found.guard_warning,
        scored_on=role,
        stages=found.stages,
        source_accuracy=found.source_accuracy,
        images=len(sets["target"].domain) if adapting else 0,
        skipped_count=len(skipped),
        skipped=skipped,
        seconds={k: round(v, 2) for k, v in {**seconds, "total": sum(seconds.values())}.items()},
        versions={"python": platform.python_version(), **{n: version(n) for n in _LIBRARIES}},
        evals=[
            _evaluation(each, before[role].labels if adapting else None, after[role].labels)
            for role, each in sets.items()
            if role != "target"
        ],
        **figures,
    )


def _evaluation(scored: scores.Scored, before: Tensor | None, after: Tensor) -> dict[str, Any]:
    truth = scored.truth
    assert truth is not None
    return {
        "name": scored.domain.cache.images.origin,
        "accuracy_before": None if before is None else scores.accuracy(before, truth),
        "accuracy_after": scores.accuracy(after, truth),
        "change": None if before is None else scores.paired_change(before, after, truth),
    }

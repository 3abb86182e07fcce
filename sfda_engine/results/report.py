"""`report.html`: this file gathers the page's figures, and the template draws them."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from sfda_engine.files import short_paths, write_atomically
from sfda_engine.model.network import Decisions
from sfda_engine.results import photos
from sfda_engine.results.pages import render
from sfda_engine.results.recorder import Findings
from sfda_engine.results.scores import Scored, class_accuracies
from sfda_engine.results.summary import Result
from sfda_engine.results.tables import change_in_words, result_rows

MOST_CLASSES = 40
_THUMBNAILS = 16
_THUMBNAIL_SIDE = 112


def write_report(
    result: Result,
    found: Findings,
    labels: Sequence[str],
    sets: Mapping[str, Scored],
    before: Mapping[str, Decisions],
    after: Mapping[str, Decisions],
    embed_photos: bool,
) -> None:
    path = result.folder / "report.html"
    was, now, role = before["target"], after["target"], result.scored_on
    changed = (was.labels != now.labels).nonzero()[:, 0]
    galleries = {
        "Labels that changed": changed[:_THUMBNAILS],
        "The least sure": now.confidence.argsort()[:_THUMBNAILS],
    }
    page = render(
        "report",
        embeds=embed_photos,
        result=result,
        rows=result_rows(result),
        change=change_in_words(result),
        labels=labels,
        shares=_shares(was.labels, now.labels, len(labels)),
        confidence=[(x.confidence.histc(10, 0, 1) / len(x.labels)).tolist() for x in (was, now)],
        curves=_curves(found.history),
        maps={
            when: _feature_map(features, decided.labels)
            for when, features, decided in (
                ("Before", found.features_before, was),
                ("After", found.features, now),
            )
            if features is not None
        },
        galleries={
            title: _gallery(sets["target"], rows.tolist(), was, now, path, embed_photos)
            for title, rows in galleries.items()
        },
        scores=role and _scores(before[role].labels, after[role].labels, sets[role].truth),
    )
    write_atomically(path, page)


def _shares(before: Tensor, after: Tensor, classes: int) -> list[tuple[int, float, float]]:
    was, now = (
        100 * labels.bincount(minlength=classes) / len(labels) for labels in (before, after)
    )
    shown = torch.maximum(was, now).argsort(descending=True, stable=True)[:MOST_CLASSES].sort()
    return [(index, float(was[index]), float(now[index])) for index in shown.values.tolist()]


def _curves(history: Sequence[Mapping[str, Any]]) -> list[tuple[str, list[float]]]:
    curves = []
    for (member, stage), group in groupby(history, lambda r: (r.get("member"), r["stage"])):
        records = list(group)
        title = f"{stage} {member}" if member else stage
        for term in dict.fromkeys(term for record in records for term in record["losses"]):
            values = [record["losses"][term] for record in records if term in record["losses"]]
            curves.append((f"{title}: {term}", values))
        if scored := [r["pseudo_label_accuracy"] for r in records if "pseudo_label_accuracy" in r]:
            curves.append((f"{title}: pseudo-label accuracy (%)", scored))
    return curves


def _feature_map(features: Tensor, labels: Tensor) -> list[tuple[float, float, int]]:
    """t-SNE, scaled to the unit square."""
    from sklearn.manifold import TSNE

    units = F.normalize(features.nan_to_num(), dim=1)
    tsne = TSNE(
        perplexity=min(20, (len(units) - 1) / 3),
        metric="precomputed",
        init="random",
        max_iter=400,
        angle=0.8,
        random_state=0,
    )
    points = tsne.fit_transform(torch.cdist(units, units).numpy())
    points = (points - points.min(axis=0)) / np.maximum(np.ptp(points, axis=0), 1e-9)
    return [(x, y, int(label)) for (x, y), label in zip(points.tolist(), labels, strict=False)]


def _gallery(
    target: Scored, rows: list[int], was: Decisions, now: Decisions, page: Path, embed: bool
) -> list[dict]:
    images, listed = target.domain.cache.images, target.domain.rows[rows].tolist()
    names = short_paths(images.names[row] for row in listed)
    return [
        {
            "name": names[images.names[at]],
            "address": photos.embedded(images, at, _THUMBNAIL_SIDE)
            if embed
            else photos.linked(images, at, page),
            "was": int(was.labels[row]),
            "now": int(now.labels[row]),
            "confidence": float(now.confidence[row]),
        }
        for row, at in zip(rows, listed, strict=True)
    ]


def _scores(before: Tensor, after: Tensor, truth: Tensor | None) -> dict[str, Any]:
    """Per-class accuracy and confusion, for the classes that do worst if there are many."""
    assert truth is not None
    was, now = class_accuracies(before, truth), class_accuracies(after, truth)
    shown = sorted(sorted(now, key=now.__getitem__)[:MOST_CLASSES])
    guesses = after[torch.isin(truth, torch.tensor(shown))].bincount()
    others = [i for i in guesses.argsort(descending=True).tolist() if guesses[i] and i not in shown]
    columns = shown + sorted(others[:10])
    width = max(*columns, int(after.max())) + 1
    counts = {index: after[truth == index].bincount(minlength=width) for index in shown}
    return {
        "classes": [(index, was[index], now[index]) for index in shown],
        "present": len(now),
        "columns": columns,
        "confusion": [(i, counts[i][columns].tolist(), int(counts[i].sum())) for i in shown],
    }

"""A run's image sets: what training may see, and apart from it, the labels that only score."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from sfda_engine.api.options import Options
from sfda_engine.data import demo
from sfda_engine.data.bit_depth import surveyed
from sfda_engine.data.classes import NO_LABEL, match_labels
from sfda_engine.data.decoding import all_skipped
from sfda_engine.data.image_cache import Domain, Encoder, ImageCache
from sfda_engine.data.images import Images, pooled
from sfda_engine.data.sources import open_images
from sfda_engine.errors import InputError, some
from sfda_engine.hooks.preprocessing import Preprocessing
from sfda_engine.model.network import Model
from sfda_engine.progress import Reporter
from sfda_engine.results.scores import Scored
from sfda_engine.training.sampling import generator

FEWEST_TARGET_IMAGES = 8
_TRAINED_ON = ("source", "validation", "labeled_target")
_USUAL_SPLITS = {"source": "train", "validation": "val"}


def list_sets(options: Options, source: str | None) -> dict[str, list[Images]]:
    """By role, every set that the run reads. Further `--eval` sets are `eval 2` and so on."""
    config = options.config
    if config.is_demo:
        target = {"target": [demo.handwritten_digits()]} if options.selections else {}
        return {"source": [demo.printed_digits()], **target}
    given = {
        "source": [source] if source else [],
        "validation": [config.source_validation] if source and config.source_validation else [],
        "target": config.target,
        "labeled_target": config.labeled_target,
    }
    given |= {f"eval {n}".removesuffix(" 1"): [x] for n, x in enumerate(config.eval, start=1)}
    return {
        role: [open_for(options, role, each) for each in paths]
        for role, paths in given.items()
        if paths
    }


def open_for(options: Options, role: str, given: str) -> Images:
    split = _USUAL_SPLITS.get(role, "test")
    return open_images(options.value(given), options.config.data_root, split)


def with_white_levels(
    listed: dict[str, list[Images]], preprocessing: Preprocessing
) -> tuple[dict[str, Images], Preprocessing]:
    """One set for each role. The target's level, or else the source's, becomes the model's, and
    the sets that only score or label are read as that model would read them."""
    given = preprocessing.white_level if preprocessing.clip else None
    sets: dict[str, Images] = {
        role: pooled([surveyed(each, given) for each in listed[role]])
        for role in ("source", "target")
        if role in listed
    }
    levels = [each.white_level for each in sets.values() if each.white_level]
    level = levels[-1] if levels else preprocessing.white_level
    for role in (role for role in listed if role not in sets):
        usual = sets["source"].white_level if role == "validation" else level
        sets[role] = pooled([surveyed(each, given, usual) for each in listed[role]])
    if "target" in sets:
        _check_size(sets["target"], len(sets["target"]))
    return {role: sets[role] for role in listed}, preprocessing.but(white_level=level)


def _check_size(target: Images, count: int) -> None:
    if count < FEWEST_TARGET_IMAGES:
        raise InputError(
            f"adaptation learns from how images group, so it needs {FEWEST_TARGET_IMAGES} or more, "
            f"and {target.origin} has {count}. `sfda-engine predict` labels any number."
        )


@dataclass(frozen=True)
class Loaded:
    """`domains` go to training. `scored` holds the target and any `eval` set, with their labels."""

    domains: dict[str, Domain]
    scored: dict[str, Scored]
    skipped: list[dict[str, str]]
    guide: dict[str, Tensor] = field(default_factory=dict)
    guide_scores: Tensor | None = None

    def fingerprints(self) -> dict[str, str]:
        every = {**{role: each.domain for role, each in self.scored.items()}, **self.domains}
        return {role: domain.fingerprint() for role, domain in every.items()}


class RunData:
    def __init__(
        self,
        sets: dict[str, Images],
        model: Model,
        open_set: bool,
        shots: int | None,
        reporter: Reporter,
        learnt: list[Images],
    ) -> None:
        classes, level = model.classes, model.preprocessing.white_level
        given = level if model.preprocessing.clip else None
        self._learnt = [
            ImageCache(surveyed(each, given, level), model.preprocessing, reporter)
            for each in learnt
        ]
        self._caches = {
            role: ImageCache(each, model.preprocessing, reporter) for role, each in sets.items()
        }
        self.sets, self._classes, self._shots = sets, classes, shots
        self._reporter = reporter
        self._labels = {
            role: match_labels(images, classes, open_set and role not in _TRAINED_ON)
            for role, images in sets.items()
        }
        for role, labels in self._labels.items():
            if labels is None and (role != "target" or shots):
                found = sorted({label for label in sets[role].labels if label})
                raise InputError(
                    f"{sets[role].origin} needs labels{' for --shots' if role == 'target' else ''}"
                    f", but has {some(found) or 'none'}. The model's classes are {some(classes)}. "
                    "In a table, call their column `label`."
                )

    def sizes(self) -> dict[str, int]:
        sizes = {role: len(images) for role, images in self.sets.items()}
        return sizes | ({"labeled_target": self._shots * len(self._classes)} if self._shots else {})

    def describe(self) -> list[tuple[str, str]]:
        lines = []
        for role, images in self.sets.items():
            found = sorted({label for label in images.labels if label})
            if role in _TRAINED_ON:
                labels = "labelled"
            elif self._labels[role] is not None:
                labels = "labels used only to score"
            else:
                labels = f"unlabelled ({some(found, 3)}: not classes)" if found else "unlabelled"
            notes = [f"{len(images):,} images", labels]
            if (own := self._labels[role]) is not None and (lacking := int((own < 0).sum())):
                notes.append(f"{lacking:,} with no label{' left out' * (role in _TRAINED_ON)}")
            notes += [
                f"white at {x.white_level}" for x in images.parts or [images] if x.white_level
            ]
            notes += [f"{len(images.passed_over):,} skipped"] * bool(images.passed_over)
            lines.append((role.replace("_", " "), f"{images.origin}: {', '.join(notes)}"))
        if self._shots:
            lines.append(("shots", f"{self._shots} target labels a class, left out of the score"))
        return lines

    def not_encoded(self, encoder: Encoder) -> int:
        """How many images have no cached features yet."""
        return sum(cache.not_encoded(encoder) for cache in self._caches.values())

    def load(self, encoder: Encoder | None, seed: int) -> Loaded:
        """Decode every set: to the features of `encoder` if there is one, or else to pixels."""
        domains, truths, skipped = {}, {}, []
        for role, images in self.sets.items():
            cache = self._caches[role]
            if encoder:
                cache.features(encoder)
            rows, labels = cache.readable_rows(), self._labels[role]
            if labels is not None and role in _TRAINED_ON:
                rows = rows[labels[rows] != NO_LABEL]
            truths[role] = None if labels is None else labels[rows]
            domains[role] = Domain(cache, rows, truths[role] if role in _TRAINED_ON else None)
            skipped += [
                {"set": role, "path": name, "reason": reason}
                for name, reason in all_skipped(images, cache.skipped).items()
            ]
        if "target" in domains:
            _check_size(self.sets["target"], len(domains["target"]))
        if self._shots and (truth := truths["target"]) is not None:
            drawn = _draw_shots(truth, self._shots, len(self._classes), seed)
            target = domains["target"]
            domains["labeled_target"] = Domain(target.cache, target.rows[drawn], truth[drawn])
        taught = [
            each.cache.digests[each.rows] for role, each in domains.items() if role in _TRAINED_ON
        ]
        taught += [cache.digests[cache.readable_rows()] for cache in self._learnt]
        scored = {
            role: Scored(domain, self._unseen(role, domain, truths[role], taught))
            for role, domain in domains.items()
            if role not in _TRAINED_ON
        }
        trained_on = {role: each for role, each in domains.items() if not role.startswith("eval")}
        return Loaded(trained_on, scored, skipped)

    def _unseen(
        self, role: str, domain: Domain, truth: Tensor | None, taught: list[Tensor]
    ) -> Tensor | None:
        """`truth`, less the labels of images whose digests are among those trained on."""
        if truth is None or not taught:
            return truth
        seen = torch.isin(domain.cache.digests[domain.rows], torch.cat(taught))
        if seen.all() and role != "target":
            raise InputError(
                f"every image of {self.sets[role].origin} is trained on, so it cannot score."
            )
        if seen.any():
            self._reporter.say(
                f"{int(seen.sum()):,} images of {role} are trained on, so they do not score."
            )
        return None if seen.all() else truth.masked_fill(seen, NO_LABEL)


def _draw_shots(truth: Tensor, shots: int, classes: int, seed: int) -> Tensor:
    order = torch.randperm(len(truth), generator=generator(seed, "shots"))
    return torch.cat([order[truth[order] == label][:shots] for label in range(classes)])

"""A run's image sets: what training may see, and apart from it, the labels that only score."""

from dataclasses import dataclass

import torch
from torch import Tensor

from sfda_engine.api.options import Options
from sfda_engine.data import demo
from sfda_engine.data.bank import Bank, Domain, Encoder
from sfda_engine.data.classes import NO_LABEL, match_labels
from sfda_engine.data.images import Images
from sfda_engine.data.sources import open_images
from sfda_engine.errors import InputError, some
from sfda_engine.model.network import Model
from sfda_engine.progress import Reporter
from sfda_engine.results.scores import Scored
from sfda_engine.training.sampling import derived_seed

FEWEST_TARGET_IMAGES = 8
_TRAINED_ON = ("source", "validation", "labeled_target")


def list_sets(options: Options, source: str | None) -> dict[str, Images]:
    """By role, every set that the run reads."""
    config = options.config
    if config.is_demo:
        target = {"target": demo.handwritten_digits()} if options.selections else {}
        return {"source": demo.printed_digits(), **target}
    given = {
        "source": source,
        "validation": config.source_validation if source else None,
        "target": config.target,
        "labeled_target": config.labeled_target,
        "eval": config.eval,
    }
    sets = {
        role: open_images(options.value(path), config.data_root)
        for role, path in given.items()
        if path
    }
    if "target" in sets:
        _check_size(sets["target"], len(sets["target"]))
    return sets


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
    ) -> None:
        classes = model.classes
        self._banks = {
            role: Bank(each, model.preprocessing, reporter) for role, each in sets.items()
        }
        self.sets, self._classes, self._shots = sets, classes, shots
        self._labels = {
            role: match_labels(images, classes, open_set and role not in _TRAINED_ON)
            for role, images in sets.items()
        }
        for role, labels in self._labels.items():
            if labels is None and (role != "target" or shots):
                found = sorted({label for label in sets[role].labels if label})
                raise InputError(
                    f"{sets[role].origin} needs labels{' for --shots' if role == 'target' else ''}"
                    f", but has {some(found) or 'none'}. The model's classes are {some(classes)}."
                )
            if labels is not None and role in _TRAINED_ON and NO_LABEL in labels:
                names = (sets[role].names[row] for row in (labels == NO_LABEL).nonzero())
                raise InputError(f"{sets[role].origin} has images with no class: {some(names)}.")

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
            lines.append(
                (role.replace("_", " "), f"{images.origin}: {len(images):,} images, {labels}")
            )
        if self._shots:
            lines.append(("shots", f"{self._shots} target labels a class, left out of the score"))
        return lines

    def not_encoded(self, encoder: Encoder) -> int:
        """How many images have no cached features yet."""
        return sum(len(b.images) for b in self._banks.values() if not b.has_features(encoder))

    def load(self, encoder: Encoder | None, seed: int) -> Loaded:
        """Decode every set: to the features of `encoder` if there is one, or else to pixels."""
        domains, truths, skipped = {}, {}, []
        for role, images in self.sets.items():
            bank = self._banks[role]
            if encoder:
                bank.features(encoder)
            rows, labels = bank.readable_rows(), self._labels[role]
            truths[role] = None if labels is None else labels[rows]
            domains[role] = Domain(bank, rows, truths[role] if role in _TRAINED_ON else None)
            skipped += [
                {"set": role, "path": images.names[row], "reason": reason}
                for row, reason in sorted(bank.skipped.items())
            ]
        if "target" in domains:
            _check_size(self.sets["target"], len(domains["target"]))
        if self._shots and (truth := truths["target"]) is not None:
            drawn = _draw_shots(truth, self._shots, len(self._classes), seed)
            target = domains["target"]
            domains["labeled_target"] = Domain(target.bank, target.rows[drawn], truth[drawn])
        scored: dict[str, Scored] = {
            role: Scored(domains[role], _unseen(domains[role], truths[role], domains))
            for role in ("target", "eval")
            if role in domains
        }
        domains.pop("eval", None)
        return Loaded(domains, scored, skipped)


def _draw_shots(truth: Tensor, shots: int, classes: int, seed: int) -> Tensor:
    generator = torch.Generator().manual_seed(derived_seed(seed, "shots"))
    order = torch.randperm(len(truth), generator=generator)
    return torch.cat([order[truth[order] == label][:shots] for label in range(classes)])


def _unseen(domain: Domain, truth: Tensor | None, domains: dict[str, Domain]) -> Tensor | None:
    """`truth`, less the labels of images that are also trained on as labelled target images."""
    taught = domains.get("labeled_target")
    if truth is None or taught is None:
        return truth
    seen = torch.isin(domain.bank.digests[domain.rows], taught.bank.digests[taught.rows])
    return None if seen.all() else truth.masked_fill(seen, NO_LABEL)

"""What `--guide` makes of a run's images and of its class names."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional as F

from sfda_engine.api.options import Options
from sfda_engine.data.descriptions import class_phrases
from sfda_engine.data.image_cache import Domain, ImageCache
from sfda_engine.data.images import Images
from sfda_engine.errors import InputError
from sfda_engine.model.guides import load_guide
from sfda_engine.model.runtime import Runtime
from sfda_engine.progress import Reporter
from sfda_engine.training.estimate import seconds_per_image

_ROLES = ("target", "labeled_target")


class Guidance:
    def __init__(
        self,
        options: Options,
        sets: Mapping[str, Images],
        classes: Sequence[str],
        beside: Runtime,
        reporter: Reporter,
    ) -> None:
        config, described = options.config, options.config.class_descriptions
        assert config.guide
        self._name = config.guide
        self._phrases = class_phrases(classes, Path(described) if described else None)
        self._guide = guide = load_guide(options.value(config.guide), beside, config.precision)
        if described and not guide.read:
            raise InputError(
                f"--class-descriptions needs a guide that reads text, and {config.guide} has no "
                "text tower or no tokenizer. Try --guide google/siglip-base-patch16-224."
            )
        self._caches = {
            role: ImageCache(sets[role], guide.runtime.preprocessing, reporter)
            for role in _ROLES
            if role in sets
        }

    def describe(self) -> str:
        reads = f', which reads such phrases as "{self._phrases[0][0]}"' * bool(self._guide.read)
        return f"{self._name}, for pseudo-labels only{reads}"

    def seconds(self) -> float:
        """What encoding will take."""
        guide = self._guide
        images = sum(cache.not_encoded(guide.encoder) for cache in self._caches.values())
        return images * seconds_per_image(guide.network, guide.runtime, exact=False)

    def features(self, domains: Mapping[str, Domain]) -> dict[str, Tensor]:
        """(n, width) by role. `--shots` draws its labelled images from the target's cache."""
        caches = {role: self._caches.get(role, self._caches["target"]) for role in _ROLES}
        return {
            role: cache.features(self._guide.encoder)[domains[role].rows]
            for role, cache in caches.items()
            if role in domains
        }

    def scores(self, features: Tensor) -> Tensor | None:
        """(n, classes) zero-shot logits for (n, width) features, if the guide reads text."""
        if not self._guide.read:
            return None
        weights = self._guide.read([phrase for each in self._phrases for phrase in each])
        by_class = weights.split([len(each) for each in self._phrases])
        means = torch.stack([each.mean(dim=0) for each in by_class])
        return F.normalize(features, dim=1) @ (weights[0].norm() * F.normalize(means, dim=1)).T

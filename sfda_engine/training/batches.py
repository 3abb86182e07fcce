"""A stage's batches, gathered and augmented ahead of the step that takes them."""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from sfda_engine.data.image_cache import Domain
from sfda_engine.data.loader import ahead
from sfda_engine.errors import InputError
from sfda_engine.hooks.stage import Stage
from sfda_engine.hooks.values import Batch
from sfda_engine.training import sampling
from sfda_engine.training.inputs import Augmentation, PixelInputs, View


class Drawn(NamedTuple):
    """One iteration's batches by stream, and all their views."""

    batches: dict[str, Batch]
    views: list[View]


class _Source(NamedTuple):
    """A stream's positions in its set, and their labels, on the host."""

    domain: Domain
    rows: Tensor
    labels: Tensor | None
    sampler: sampling.Sampler
    augmentations: list[Augmentation]


class Batches:
    def __init__(
        self,
        stage: Stage,
        domains: Mapping[str, Domain],
        inputs: PixelInputs,
        own_augmentations: Mapping[str, Augmentation],
        seed: int,
    ) -> None:
        self._inputs, self._place = inputs, (seed, stage.name)
        self._sources: dict[str, _Source] = {}
        for name, stream in stage.streams.items():
            if (domain := domains.get(stream.data)) is None:
                raise InputError(
                    f"stage {stage.name} draws from {stream.data}, which is not given."
                )
            inputs.open(domain)
            rows = torch.arange(len(domain)) if stream.rows is None else stream.rows.cpu()
            labels = domain.subset(rows).labels if stream.labels is None else stream.labels.cpu()
            size = sampling.batch_size(stage, stream)
            sampler = sampling.Sampler(len(rows), size, stream, *self._place, name)
            views = [own_augmentations.get(x, x) for x in stream.augmentations(stage.augment)]
            self._sources[name] = _Source(domain, rows, labels, sampler, views)
        sizes = {name: len(source.rows) for name, source in self._sources.items()}
        self.per_epoch = sampling.steps_per_epoch(stage, sizes)
        self.images = sum(sampling.batch_size(stage, s) for s in stage.streams.values())

    def drawn(self, indices: range) -> Iterator[Drawn]:
        """A thread pays only while the step leaves the host idle, on a GPU, or the loading does, on
        a disk. Otherwise it would take the step's own cores."""
        inputs, sources = self._inputs, self._sources.values()
        overlaps = not inputs.on_features and (
            inputs.runtime.device.type != "cpu"
            or any(source.domain.cache.pixels().spills for source in sources)
        )
        return (finish() for finish in (ahead if overlaps else map)(self._load, indices))

    def _load(self, index: int) -> Callable[[], Drawn]:
        send, loaded = self._inputs.runtime.send, {}
        for name, source in self._sources.items():
            chosen = source.sampler.batch(index)
            rows, labels = source.rows[chosen], source.labels
            views = [
                self._inputs.load(source.domain, rows, augment, self._generator(name, index, view))
                for view, augment in enumerate(source.augmentations)
            ]
            loaded[name] = rows, views, None if labels is None else labels[chosen]

        def finish() -> Drawn:
            drawn = Drawn({}, [])
            for name, (rows, waiting, labels) in loaded.items():
                drawn.views.extend(views := [view() for view in waiting])
                sent = None if labels is None else send(labels)
                drawn.batches[name] = Batch(send(rows), tuple(x.inputs for x in views), sent)
            return drawn

        return finish

    def _generator(self, *place: object) -> torch.Generator | None:
        """Each view has its own, so that it does not matter when or where it is made."""
        return None if self._inputs.on_features else sampling.generator(*self._place, *place)

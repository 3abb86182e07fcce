"""What feeds the network: pixels, a frozen prefix's activations, or cached features.

A stage chooses one kind as it starts. Each makes views of images, and runs the backbone on them.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import ClassVar, NamedTuple

import torch
from torch import Generator, Tensor

from sfda_engine.data.image_cache import Domain, ImageCache
from sfda_engine.hooks.values import Outputs
from sfda_engine.model.graphs import Graphs
from sfda_engine.model.network import Network
from sfda_engine.model.prefix import Cut, is_watched
from sfda_engine.model.runtime import Runtime
from sfda_engine.model.sharding import forked_randomness
from sfda_engine.progress import Reporter
from sfda_engine.training.plan import StagePlan

ACTIVATION_BYTES = 2 * 2**30
"""How much of a frozen prefix's output is kept. A set that needs more is computed each time."""
_HEAD_BATCH = 2048

Augmentation = str | Callable[[Tensor], Tensor]


class View(NamedTuple):
    """A batch on the device. If it is not augmented, `origin` says which images it shows."""

    inputs: Tensor
    origin: tuple[ImageCache, Tensor] | None = None


@dataclass
class PixelInputs:
    network: Network
    runtime: Runtime
    reporter: Reporter
    on_features: ClassVar[bool] = False

    def open(self, domain: Domain) -> None:
        """Decode a set, unless that is done."""
        domain.cache.pixels()

    def load(
        self, domain: Domain, chosen: Tensor, augment: Augmentation, generator: Generator | None
    ) -> Callable[[], View]:
        """Do what the host can, on any thread. The rest, the device's or a plugin's, is a call."""
        runtime, rows, preprocessing = self.runtime, domain.rows[chosen], self.runtime.preprocessing
        name = augment if isinstance(augment, str) else "own"
        crops = preprocessing.cropped(domain.cache.pixels().take(rows), name, generator)
        origin = None if preprocessing.varies(name) else (domain.cache, rows)
        if runtime.device.type == "cpu" and isinstance(augment, str):
            view = View(preprocessing.finished(crops, augment, generator), origin)
            return lambda: view
        crops = runtime.pinned(crops)
        return lambda: View(preprocessing.finished(runtime.send(crops), augment, generator), origin)

    def backbone(self, view: View, exact: bool = False) -> Tensor:
        return self.runtime.backbone(self.network, view.inputs, exact)

    def features(self, domain: Domain) -> Tensor:
        """(n, width) the backbone's outputs for a whole set, cached while it stays as it is."""
        return FeatureInputs(self.network, self.runtime, self.reporter).features(domain)

    def _eval_batch(self, domain: Domain, exact: bool) -> int:
        return self.runtime.eval_batch

    @torch.no_grad()
    def evaluate(self, domain: Domain, exact: bool = True) -> Outputs:
        """One pass over a whole set, in eval mode. It leaves the network in eval mode."""
        network, count, device = self.network.eval(), len(domain), self.runtime.device
        features = torch.empty(count, network.feature_width, device=device)
        logits = torch.empty(count, network.class_count, device=device)
        shape = count * (not self.on_features), network.backbone_width
        kept = features.new_empty(shape, dtype=torch.bfloat16)
        self.open(domain)

        def encode(chosen: Tensor) -> Tensor:
            return self.backbone(self.load(domain, chosen, "none", None)(), exact)

        with self.reporter.task("label", count) as advance:
            for chosen in torch.arange(count).split(self._eval_batch(domain, exact)):
                rows = slice(int(chosen[0]), int(chosen[-1]) + 1)
                encoded = self.runtime.within_memory(encode, chosen)
                if not self.on_features:
                    kept[rows] = encoded
                features[rows] = network.neck(encoded)
                logits[rows] = network.classifier(features[rows])
                advance(len(chosen), "")
        return Outputs(features, logits, None if self.on_features else kept)


@dataclass
class GraphedInputs(PixelInputs):
    """On CUDA, a stage's training passes are recorded, and then replayed."""

    def __post_init__(self) -> None:
        run = partial(self.runtime.backbone, self.network)
        self.graphs = Graphs(self.network.backbone, run, self.runtime.device)

    def backbone(self, view: View, exact: bool = False) -> Tensor:
        return super().backbone(view, exact) if exact else self.graphs(view.inputs)


@dataclass
class PrefixInputs(PixelInputs):
    """The backbone's first layers are frozen, so each plain image goes through them once."""

    cut: Cut
    _activations: dict[ImageCache, Tensor | None] = field(default_factory=dict)

    def backbone(self, view: View, exact: bool = False) -> Tensor:
        if view.origin and not view.inputs.requires_grad:
            cache, rows = view.origin
            if (kept := self._kept(cache, exact)) is not None:
                activations = kept[self.runtime.send(rows)]
                return self.runtime.run(self.network, self.cut.second_half, activations).float()
        return super().backbone(view, exact)

    def _eval_batch(self, domain: Domain, exact: bool) -> int:
        return self.runtime.eval_batch * (1 if self._kept(domain.cache, exact) is None else 4)

    @torch.no_grad()
    def _kept(self, cache: ImageCache, exact: bool) -> Tensor | None:
        """What the prefix makes of every image, if that fits, is precise enough, and hides no
        layer from a forward hook."""
        if (exact and self.runtime.bfloat16) or is_watched(self.network.backbone):
            return None
        if cache not in self._activations:
            runtime, network, kept = self.runtime, self.network, None
            held = sum(each.nbytes for each in self._activations.values() if each is not None)
            # When this happens differs in a resumed run, so it must draw nothing from the stream.
            with forked_randomness(runtime.device):
                for rows in cache.readable_rows().split(runtime.eval_batch):
                    images = runtime.laid_out(network, runtime.inputs(cache.pixels().take(rows)))
                    part = runtime.run(network, self.cut.first_half, images)
                    if kept is None:
                        if held + part[0].nbytes * len(cache.images) > ACTIVATION_BYTES:
                            break
                        kept = torch.empty_like(part[:1].expand(len(cache.images), *part.shape[1:]))
                    kept[rows] = part
            self._activations[cache] = kept
        return self._activations[cache]


@dataclass
class FeatureInputs(PixelInputs):
    """The backbone stays as it is when this is made."""

    on_features: ClassVar[bool] = True

    def __post_init__(self) -> None:
        self.encoder = self.runtime.encoder(self.network)

    def open(self, domain: Domain) -> None:
        domain.cache.features(self.encoder)

    def load(
        self, domain: Domain, chosen: Tensor, augment: Augmentation, generator: Generator | None
    ) -> Callable[[], View]:
        features = domain.cache.features(self.encoder).index_select(0, domain.rows[chosen])
        return lambda: View(self.runtime.send(features))

    def backbone(self, view: View, exact: bool = False) -> Tensor:
        return view.inputs

    def features(self, domain: Domain) -> Tensor:
        return self.runtime.send(domain.cache.features(self.encoder)[domain.rows])

    def _eval_batch(self, domain: Domain, exact: bool) -> int:
        return _HEAD_BATCH


def plain_inputs(present: PixelInputs, on_features: bool) -> PixelInputs:
    """Features or whole pixels. The `present` features serve, as their backbone has not moved."""
    if on_features and present.on_features:
        return present
    kind = FeatureInputs if on_features else PixelInputs
    return kind(present.network, present.runtime, present.reporter)


def inputs_for(plan: StagePlan, present: PixelInputs, whole_backbone: bool) -> PixelInputs:
    """A stage's. It needs the `whole_backbone` if it adapts or looks at frozen layers."""
    network, runtime = present.network, present.runtime
    if plan.frozen and not (plan.stage.on_features or whole_backbone or is_watched(network)):
        shape, generator = runtime.preprocessing.input_shape, Generator().manual_seed(0)
        probe = runtime.laid_out(network, runtime.send(torch.randn(2, *shape, generator=generator)))
        if cut := Cut.find(network.backbone, plan.frozen, probe):
            return PrefixInputs(network, runtime, present.reporter, cut)
    if runtime.can_replay(network) and not plan.stage.on_features:
        return GraphedInputs(network, runtime, present.reporter)
    return plain_inputs(present, plan.stage.on_features)

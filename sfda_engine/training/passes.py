"""Feeding a network: pixels, or what its frozen layers are already known to make of them."""

import copy
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from sfda_engine.data.augmentation import Augment
from sfda_engine.data.bank import Bank, Domain, Encoder
from sfda_engine.model.modes import in_mode
from sfda_engine.model.network import Network, Outputs
from sfda_engine.model.prefix import Cut
from sfda_engine.model.runtime import Runtime
from sfda_engine.model.sharding import forked_randomness
from sfda_engine.progress import Reporter

ACTIVATION_BYTES = 2 * 2**30
"""How much of a frozen prefix's output is kept. A set that needs more is computed each time."""
_HEAD_BATCH = 2048
_STATISTICS_BATCH = 64


class Passes:
    def __init__(self, network: Network, runtime: Runtime, reporter: Reporter) -> None:
        self.network, self.runtime, self._reporter = network, runtime, reporter
        self._encoder: Encoder | None = None
        self._cut: Cut | None = None
        self._activations: dict[Bank, Tensor | None] = {}
        self._at_cut = WeakIdKeyDictionary()

    @property
    def on_features(self) -> bool:
        return self._encoder is not None

    def use_features(self, frozen: bool) -> None:
        """Say whether the backbone stays as it now is, so that its outputs can be cached."""
        self._cut, self._activations = None, {}
        if not frozen:
            self._encoder = None
        elif self._encoder is None:
            self._encoder = self.runtime.encoder(self.network)

    def use_prefix(self, frozen: set[nn.Parameter]) -> None:
        """Say that these first layers stay as they now are, until the next `use_features`."""
        shape = self.runtime.preprocessing.input_shape
        probe = torch.randn(2, *shape, generator=torch.Generator().manual_seed(0))
        probe = self.runtime.laid_out(self.network, self.runtime.send(probe))
        self._cut = Cut.find(self.network.backbone, frozen, probe)

    @property
    def encoder(self) -> Encoder | None:
        return self._encoder

    def may_move(self, key: str) -> bool:
        """Whether an entry of the network's state is outside a frozen backbone."""
        return not (self.on_features and key.startswith("backbone."))

    def copied_weights(self, wanted: Callable[[str], bool] | None = None) -> dict[str, Tensor]:
        """Some of the network's state; by default, all that may move."""
        state, wanted = self.network.state_dict(), wanted or self.may_move
        return copy.deepcopy({key: value for key, value in state.items() if wanted(key)})

    def cached_features(self, domain: Domain) -> Tensor:
        encoder = self._encoder or self.runtime.encoder(self.network)
        return self.runtime.send(domain.bank.features(encoder)[domain.rows])

    def inputs(self, domain: Domain, chosen: Tensor, augment: Augment) -> Tensor:
        rows, bank = domain.rows[chosen], domain.bank
        if self._encoder:
            return self.runtime.send(bank.features(self._encoder).index_select(0, rows))
        images = self.runtime.inputs(bank.pixels().take(rows), augment)
        if self._cut and not self.runtime.preprocessing.varies(augment):
            self._at_cut[images] = bank, self.runtime.send(rows)
        return images

    def backbone(self, inputs: Tensor, exact: bool = False) -> Tensor:
        if self._encoder:
            return inputs
        if self._cut and inputs in self._at_cut and not inputs.requires_grad:
            bank, rows = self._at_cut[inputs]
            if (activations := self._kept(bank, exact)) is not None:
                second_half = self._cut.second_half
                return self.runtime.run(self.network, second_half, activations[rows]).float()
        return self.runtime.backbone(self.network, inputs, exact)

    @torch.no_grad()
    def evaluate(self, domain: Domain, exact: bool = True) -> Outputs:
        """One pass over a whole set, in eval mode. It leaves the network in eval mode."""
        network, count, device = self.network.eval(), len(domain), self.runtime.device
        features = torch.empty(count, network.feature_width, device=device)
        logits = torch.empty(count, network.class_count, device=device)
        kept = None
        if not self._encoder:
            kept = features.new_empty(count, network.architecture.width, dtype=torch.bfloat16)
        self.inputs(domain, torch.arange(1), "none")  # Any decoding shows its own progress first.
        size = self.runtime.eval_batch * (1 if self._kept(domain.bank, exact) is None else 4)
        size = _HEAD_BATCH if self._encoder else size
        with self._reporter.task("label", count) as advance:
            for start in range(0, count, size):
                rows = slice(start, start + size)
                chosen = torch.arange(start, min(start + size, count))
                encoded = self.backbone(self.inputs(domain, chosen, "none"), exact)
                if kept is not None:
                    kept[rows] = encoded
                features[rows] = network.neck(encoded)
                logits[rows] = network.classifier(features[rows])
                advance(len(chosen), "")
        return Outputs(features, logits, kept)

    def evaluate_and_cache(self, domain: Domain) -> Outputs:
        """An exact pass whose features a later stage on the frozen backbone finds ready."""
        was_on_features = self.on_features
        self.use_features(True)
        outputs = self.evaluate(domain)
        self.use_features(was_on_features)
        return outputs

    @torch.no_grad()
    def with_own_statistics(self, domain: Domain, layers: list[nn.Module], keep: bool) -> Tensor:
        """Logits when some BatchNorm `layers` use, and may `keep`, a set's own."""
        network, runtime, logits = self.network.eval(), self.runtime, []
        for layer in layers:
            layer.training = True
        batches = domain.bank.peek(domain.rows).tensor_split(-(-len(domain) // _STATISTICS_BATCH))
        for index, pixels in enumerate(batches):
            with in_mode(network, "statistics" if keep else "paused", index):
                encoded = runtime.backbone(network, runtime.inputs(pixels))
                logits.append(network.classifier(network.neck(encoded)))
        network.eval()
        return torch.cat(logits)

    @torch.no_grad()
    def _kept(self, bank: Bank, exact: bool) -> Tensor | None:
        """What the frozen prefix makes of every image, if that fits and is precise enough."""
        if not (cut := self._cut) or (exact and self.runtime.bfloat16):
            return None
        if bank not in self._activations:
            runtime, kept = self.runtime, None
            room = ACTIVATION_BYTES - sum(
                a.nbytes for a in self._activations.values() if a is not None
            )
            # When this happens differs in a resumed run, so it must draw nothing from the stream.
            with forked_randomness(runtime.device):
                for rows in bank.readable_rows().split(runtime.eval_batch):
                    images = runtime.laid_out(
                        self.network, runtime.inputs(bank.pixels().take(rows))
                    )
                    part = runtime.run(self.network, cut.first_half, images)
                    if kept is None:
                        if part[0].nbytes * len(bank.images) > room:
                            break
                        kept = torch.empty_like(part[:1].expand(len(bank.images), *part.shape[1:]))
                    kept[rows] = part
            self._activations[bank] = kept
        return self._activations[bank]

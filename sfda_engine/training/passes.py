"""Feeding a network: pixels, or the cached features of its backbone while that is frozen."""

import hashlib

import torch
from torch import Tensor

from sfda_engine.data.bank import Domain, Encoder
from sfda_engine.data.preprocessing import Augment
from sfda_engine.model.backbones import CUSTOM
from sfda_engine.model.network import Network, Outputs
from sfda_engine.model.runtime import Runtime
from sfda_engine.progress import Reporter

_HEAD_BATCH = 2048


class Passes:
    def __init__(self, network: Network, runtime: Runtime, reporter: Reporter) -> None:
        self.network, self.runtime, self._reporter = network, runtime, reporter
        self._encoder: Encoder | None = None

    @property
    def on_features(self) -> bool:
        return self._encoder is not None

    def use_features(self, frozen: bool) -> None:
        """Say whether the backbone stays as it now is, so that its outputs can be cached."""
        if not frozen:
            self._encoder = None
        elif self._encoder is None:
            lasting = self.network.architecture.backbone != CUSTOM
            self._encoder = Encoder(self._backbone_digest(), self._encode, lasting)

    @property
    def encoder(self) -> Encoder:
        assert self._encoder is not None
        return self._encoder

    def inputs(self, domain: Domain, chosen: Tensor, augment: Augment) -> Tensor:
        rows = domain.rows[chosen]
        if self._encoder:
            return domain.bank.features(self._encoder).index_select(0, rows).to(self.runtime.device)
        return self.runtime.inputs(domain.bank.pixels().take(rows), augment)

    def backbone(self, inputs: Tensor, exact: bool = False) -> Tensor:
        return inputs if self._encoder else self.runtime.backbone(self.network, inputs, exact)

    @torch.no_grad()
    def evaluate(self, domain: Domain, exact: bool = True) -> Outputs:
        """One pass over a whole set, in eval mode. It leaves the network in eval mode."""
        network = self.network.eval()
        features = torch.empty(len(domain), network.feature_width, device=self.runtime.device)
        logits = torch.empty(len(domain), network.class_count, device=self.runtime.device)
        size = _HEAD_BATCH if self._encoder else self.runtime.eval_batch
        self.inputs(domain, torch.arange(1), "none")  # Any decoding shows its own progress first.
        with self._reporter.task("label", len(domain)) as advance:
            for start in range(0, len(domain), size):
                rows = slice(start, start + size)
                chosen = torch.arange(start, min(start + size, len(domain)))
                encoded = self.backbone(self.inputs(domain, chosen, "none"), exact)
                features[rows] = network.neck(encoded)
                logits[rows] = network.classifier(features[rows])
                advance(len(chosen), "")
        return Outputs(features, logits)

    def _encode(self, pixels: Tensor) -> Tensor:
        self.network.backbone.eval()
        return self.runtime.encode(self.network, pixels)

    def _backbone_digest(self) -> str:
        backbone, architecture = self.network.backbone, self.network.architecture
        identity = (architecture.backbone, architecture.arguments, self.runtime.device.type)
        digest = hashlib.sha256(f"{identity}{backbone}".encode())
        for tensor in backbone.state_dict().values():
            digest.update(tensor.cpu().contiguous().numpy())
        return digest.hexdigest()

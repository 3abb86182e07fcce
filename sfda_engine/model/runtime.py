"""Where and how a network runs: device, precision, memory layout and batch size."""

import hashlib
import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from sfda_engine import ranks
from sfda_engine.data.image_cache import Encoder
from sfda_engine.errors import is_out_of_memory
from sfda_engine.heap import release_gaps
from sfda_engine.hooks.preprocessing import Preprocessing
from sfda_engine.model import devices
from sfda_engine.model.backbones import CUSTOM, TRANSFORMERS
from sfda_engine.model.kernels import fast_float32
from sfda_engine.model.modes import in_mode
from sfda_engine.model.network import Network
from sfda_engine.model.sharding import sharded

_STATISTICS_BATCH = 64


@dataclass
class Runtime:
    """`note` says why a GPU that is there is not used."""

    device: torch.device
    preprocessing: Preprocessing
    bfloat16: bool = False
    note: str = ""
    _most_at_once: int = 2**31

    @classmethod
    def choose(cls, device: str, precision: str, preprocessing: Preprocessing) -> Runtime:
        chosen, note = devices.choose(device)
        if precision != "auto":
            return cls(chosen, preprocessing, precision == "bfloat16", note)
        # With very few pixels, casting the weights costs a CPU as much as bfloat16 saves.
        pays = chosen.type != "cpu" or max(preprocessing.size) > 16
        return cls(chosen, preprocessing, pays and devices.has_bfloat16(chosen), note)

    def describe(self) -> str:
        threads = f", {torch.get_num_threads()} threads" if self.device.type == "cpu" else ""
        processes = f", in each of {ranks.count()} processes" if ranks.count() > 1 else ""
        return f"{self.device}{threads}, {'bfloat16' if self.bfloat16 else 'float32'}{processes}"

    @property
    def eval_batch(self) -> int:
        """A CPU is fastest while a batch's activations stay in its cache."""
        at_224 = 16 if self.device.type == "cpu" else 256
        each = min(256, math.ceil(at_224 * 224**2 / math.prod(self.preprocessing.size)))
        return each * ranks.count()

    def place(self, network: Network) -> None:
        network.to(self.device)
        network.channels_last = _bears_channels_last(network)
        if network.channels_last:
            network.to(memory_format=torch.channels_last)

    def can_replay(self, network: Network) -> bool:
        """Users' code and Transformers' may choose on the host which layers to run, and processes
        exchange their statistics through it."""
        free = _is_custom(network) or network.architecture.backbone.startswith(TRANSFORMERS)
        return self.device.type == "cuda" and ranks.count() == 1 and not free

    def laid_out(self, network: Network, images: Tensor) -> Tensor:
        return images.contiguous(memory_format=_layout(network))

    def pinned(self, values: Tensor) -> Tensor:
        pins = self.device.type == "cuda" and values.is_cpu and not values.is_pinned()
        return torch.empty_like(values, pin_memory=True).copy_(values) if pins else values

    def send(self, values: Tensor) -> Tensor:
        """To the device. The host does not wait, so it prepares batches while a GPU works."""
        # MPS reads the host's memory later, and does not keep it alive until then.
        return self.pinned(values).to(self.device, non_blocking=self.device.type != "mps")

    def inputs(self, pixels: Tensor) -> Tensor:
        return self.preprocessing.inputs(self.send(pixels))

    def within_memory(self, work: Callable[[Tensor], Tensor], batch: Tensor) -> Tensor:
        """`work(batch)`, for work that treats each row alone. It is halved until it fits."""
        while True:
            try:
                parts = [work(part) for part in batch.split(self._most_at_once)]
                return parts[0] if len(parts) == 1 else torch.cat(parts)
            except (RuntimeError, MemoryError) as error:
                size = min(len(batch), self._most_at_once)
                # Other processes would not know that this one has split its batch.
                if size == 1 or ranks.count() > 1 or not is_out_of_memory(error):
                    raise
                self._most_at_once = size // 2

    def run(
        self,
        network: Network,
        layers: Callable[[Tensor], Tensor],
        inputs: Tensor,
        exact: bool = False,
    ) -> Tensor:
        """Run its backbone, or a part of it. Nothing else is in bfloat16, or spread over ranks."""
        mixed = self.bfloat16 and not exact
        release_gaps()
        plain = self.device.type == "cpu" and not mixed and not _is_custom(network)
        kernels = fast_float32(max(self.preprocessing.size)) if plain else nullcontext()
        with torch.autocast(self.device.type, torch.bfloat16, mixed), kernels:
            return sharded(layers, inputs)

    def backbone(self, network: Network, images: Tensor, exact: bool = False) -> Tensor:
        """(n, width) in float32."""
        return self.run(network, network.backbone, self.laid_out(network, images), exact).float()

    @torch.no_grad()
    def encode(self, network: Network, pixels: Tensor, exact: bool = True) -> Tensor:
        """The backbone's output for any number of decoded images, in its present mode."""

        def encode(batch: Tensor) -> Tensor:
            return self.backbone(network, self.inputs(batch), exact)

        return torch.cat([self.within_memory(encode, x) for x in pixels.split(self.eval_batch)])

    @torch.no_grad()
    def with_own_statistics(
        self, network: Network, pixels: Tensor, layers: list[nn.Module], keep: bool
    ) -> Tensor:
        """Logits when some BatchNorm `layers` use, and may `keep`, these images' own."""
        network.eval()
        for layer in layers:
            layer.training = True
        logits = []
        for index, batch in enumerate(pixels.tensor_split(-(-len(pixels) // _STATISTICS_BATCH))):
            with in_mode(network, "statistics" if keep else "paused", index):
                encoded = self.backbone(network, self.inputs(batch))
                logits.append(network.classifier(network.neck(encoded)))
        network.eval()
        return torch.cat(logits)

    def encoder(self, network: Network, exact: bool = True) -> Encoder:
        """The backbone as it now is, under a key that covers its weights and statistics."""
        backbone, architecture = network.backbone, network.architecture
        mixed = self.bfloat16 and not exact
        identity = (architecture.backbone, architecture.arguments, self.device.type, mixed)
        digest = hashlib.sha256(f"{identity}{architecture.cut}{backbone}".encode())
        for tensor in backbone.state_dict().values():
            digest.update(tensor.cpu().contiguous().numpy())

        def encode(pixels: Tensor) -> Tensor:
            backbone.eval()
            return self.encode(network, pixels, exact)

        return Encoder(digest.hexdigest(), encode, lasting=not _is_custom(network))


def _is_custom(network: Network) -> bool:
    """Users' own code may rely on torch's defaults, as `view` does on the memory layout."""
    return network.architecture.backbone == CUSTOM


def _layout(network: Network) -> torch.memory_format:
    return torch.channels_last if network.channels_last else torch.contiguous_format


def _bears_channels_last(network: Network) -> bool:
    """oneDNN corrupts memory in the backward pass of a strided 1 × 1 convolution over the image's
    own channels (uxlfoundation/oneDNN#6035), which RepVGG and its like start with."""
    convolutions = (layer for layer in network.modules() if isinstance(layer, nn.Conv2d))
    strided = (x for x in convolutions if x.kernel_size == (1, 1) and x.stride != (1, 1))
    return not _is_custom(network) and all(layer.in_channels > 3 for layer in strided)

"""Where and how a network runs: device, precision, memory layout and batch size."""

import hashlib
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from sfda_engine import ranks
from sfda_engine.data.augmentation import Augment
from sfda_engine.data.bank import Encoder
from sfda_engine.data.preprocessing import Preprocessing
from sfda_engine.errors import InputError
from sfda_engine.heap import release_gaps
from sfda_engine.model.backbones import CUSTOM
from sfda_engine.model.kernels import fast_float32
from sfda_engine.model.network import Network
from sfda_engine.model.sharding import sharded


@dataclass(frozen=True)
class Runtime:
    device: torch.device
    preprocessing: Preprocessing
    bfloat16: bool = False

    @classmethod
    def choose(cls, device: str, precision: str, preprocessing: Preprocessing) -> "Runtime":
        if device == "auto":
            device = "cuda" if torch.cuda.is_available() else "cpu"
        try:
            chosen = torch.zeros(1, device=device).device
        except (RuntimeError, AssertionError, ImportError) as error:
            cause = str(error).partition("\n")[0].partition(". ")[0]
            raise InputError(f"cannot use --device {device}: {cause}.") from None
        if precision != "auto":
            return cls(chosen, preprocessing, precision == "bfloat16")
        if chosen.type == "cuda":
            with torch.cuda.device(chosen):
                return cls(chosen, preprocessing, torch.cuda.is_bf16_supported(False))
        features = torch.cpu.get_capabilities()
        native = chosen.type == "cpu" and (features.get("avx512_bf16") or features.get("amx_bf16"))
        # With very few pixels, casting the weights costs as much as bfloat16 saves.
        return cls(chosen, preprocessing, bool(native) and max(preprocessing.size) > 16)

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

    def laid_out(self, network: Network, images: Tensor) -> Tensor:
        return images.contiguous(memory_format=_layout(network))

    def send(self, values: Tensor) -> Tensor:
        """To the device. The host does not wait, so it prepares batches while a GPU works."""
        if self.device.type == "cuda" and not values.is_cuda:
            values = values.pin_memory()
        return values.to(self.device, non_blocking=True)

    def inputs(self, pixels: Tensor, augment: Augment = "none") -> Tensor:
        return self.preprocessing.inputs(self.send(pixels), augment)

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
        with torch.autocast(self.device.type, torch.bfloat16, mixed), _true_float32(), kernels:
            return sharded(layers, inputs)

    def backbone(self, network: Network, images: Tensor, exact: bool = False) -> Tensor:
        """(n, width) in float32."""
        return self.run(network, network.backbone, self.laid_out(network, images), exact).float()

    @torch.no_grad()
    def encode(self, network: Network, pixels: Tensor, exact: bool = True) -> Tensor:
        """The backbone's output for any number of decoded images, in its present mode."""
        batches = pixels.split(self.eval_batch)
        return torch.cat([self.backbone(network, self.inputs(batch), exact) for batch in batches])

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


@contextmanager
def _true_float32() -> Iterator[None]:
    """By default, cuDNN rounds a float32 convolution's inputs to TF32."""
    convolutions = torch.backends.cudnn.conv  # type: ignore[attr-defined]
    before, convolutions.fp32_precision = convolutions.fp32_precision, "ieee"
    try:
        yield
    finally:
        convolutions.fp32_precision = before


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

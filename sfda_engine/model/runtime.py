"""Where and how a network runs: device, precision, memory layout and batch size."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from sfda_engine.data.preprocessing import Augment, Preprocessing
from sfda_engine.errors import InputError
from sfda_engine.model.backbones import CUSTOM
from sfda_engine.model.network import Network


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
            return cls(chosen, preprocessing, torch.cuda.is_bf16_supported(False))
        features = torch.cpu.get_capabilities()
        native = chosen.type == "cpu" and (features.get("avx512_bf16") or features.get("amx_bf16"))
        # On small images, casting the weights costs about as much as bfloat16 saves.
        return cls(chosen, preprocessing, bool(native) and preprocessing.image_size > 64)

    def describe(self) -> str:
        threads = f", {torch.get_num_threads()} threads" if self.device.type == "cpu" else ""
        return f"{self.device}{threads}, {'bfloat16' if self.bfloat16 else 'float32'}"

    @property
    def eval_batch(self) -> int:
        """A CPU is fastest while a batch's activations stay in its cache."""
        at_224 = 8 if self.device.type == "cpu" else 256
        return max(1, min(256, math.ceil(at_224 * (224 / self.preprocessing.image_size) ** 2)))

    def place(self, network: Network) -> None:
        network.to(self.device)
        if network.architecture.backbone != CUSTOM:  # Users' code may `view` its activations.
            network.to(memory_format=torch.channels_last)

    def inputs(self, pixels: Tensor, augment: Augment = "none") -> Tensor:
        if self.device.type == "cuda":
            pixels = pixels.pin_memory()
        on_device = pixels.to(self.device, non_blocking=self.device.type == "cuda")
        return self.preprocessing.inputs(on_device, augment)

    def backbone(self, network: Network, images: Tensor, exact: bool = False) -> Tensor:
        """(n, width) in float32. Only the backbone ever runs in bfloat16, and not if `exact`."""
        custom = network.architecture.backbone == CUSTOM
        layout = torch.contiguous_format if custom else torch.channels_last
        with torch.autocast(self.device.type, torch.bfloat16, self.bfloat16 and not exact):
            return network.backbone(images.contiguous(memory_format=layout)).float()

    @torch.no_grad()
    def encode(self, network: Network, pixels: Tensor, exact: bool = True) -> Tensor:
        """The backbone's output for any number of decoded images, in its present mode."""
        batches = pixels.split(self.eval_batch)
        return torch.cat([self.backbone(network, self.inputs(batch), exact) for batch in batches])

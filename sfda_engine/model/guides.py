"""A guide: a frozen encoder from elsewhere, whose features only improve pseudo-labels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from sfda_engine.data.image_cache import Encoder
from sfda_engine.errors import InputError, some
from sfda_engine.hooks.preprocessing import Preprocessing
from sfda_engine.model import backbones
from sfda_engine.model.digit_nets import DIGIT_NETS
from sfda_engine.model.final_layers import cut_off, find_final_layers
from sfda_engine.model.formats import transformers_models
from sfda_engine.model.formats.image_processors import measured_preprocessing
from sfda_engine.model.network import Architecture, Network
from sfda_engine.model.runtime import Runtime

_SIZE = 224
_PHRASES_AT_ONCE = 32

Reader = Callable[[Sequence[str]], Tensor]


@dataclass(frozen=True)
class Guide:
    """Attributes:
    network: Only its backbone is used.
    read: A text tower. It gives (phrases, width) weights that turn unit features into logits.
    """

    network: Network
    runtime: Runtime
    encoder: Encoder
    read: Reader | None = None


class _Pooled(nn.Module):
    """A Transformers encoder's own pooled output."""

    def __init__(self, model: Any, projection: nn.Module | None = None) -> None:
        super().__init__()
        self.model, self.projection = model, projection or nn.Identity()

    def forward(self, images: Tensor) -> Tensor:
        return self.projection(self.model(pixel_values=images).pooler_output.flatten(1))


class _ClassToken(_Pooled):
    """For a masked autoencoder, which shuffles its patches at random unless it is given noise."""

    def forward(self, images: Tensor) -> Tensor:
        patches = torch.arange(
            self.model.embeddings.patch_embeddings.num_patches, device=images.device
        )
        outputs = self.model(pixel_values=images, noise=patches.float().expand(len(images), -1))
        return outputs.last_hidden_state[:, 0]


def load_guide(given: str | nn.Module, beside: Runtime, precision: str) -> Guide:
    """By timm name, or by the `owner/model` or folder of a Transformers model.

    A module must map the adapted model's own inputs to (n, width) features.
    """
    read = None
    if isinstance(given, nn.Module):
        encoder = backbones.copy_of(given)
        name, preprocessing = backbones.CUSTOM, beside.preprocessing
    else:
        if "/" in given and not given.startswith("hf-hub:"):
            encoder, fields, read = _from_transformers(given)
        else:
            encoder, fields = _from_timm(given)
        # Squashed, as what lies near the edges counts too.
        name, preprocessing = given, Preprocessing(**{**fields, "resize": "squash"})
    width = backbones.feature_width(encoder.cpu(), preprocessing)
    network = Network(encoder, Architecture(backbone=name, width=width), class_count=2)
    runtime = Runtime.choose(str(beside.device), precision, preprocessing)
    runtime.place(network)
    return Guide(network, runtime, runtime.encoder(network, exact=False), read)


def _from_timm(name: str) -> tuple[nn.Module, dict[str, Any]]:
    if name in DIGIT_NETS:
        raise InputError(f"--guide {name}: a guide must have pretrained weights.")
    if name.startswith("hf-hub:"):
        model: Any = backbones.build_backbone(name, {}, pretrained=True)
        return model, backbones.timm_preprocessing(model.pretrained_cfg)
    name = backbones.resolve_name(name)
    served = Preprocessing(**backbones.usual_preprocessing(name))
    size = min(_SIZE, *served.size)
    arguments = backbones.usual_arguments(name, served.but(image_size=size))
    return backbones.build_backbone(name, arguments, pretrained=True), {
        **dict(served),
        "image_size": size,
    }


def _from_transformers(name: str) -> tuple[nn.Module, dict[str, Any], Reader | None]:
    model, missing = transformers_models.pretrained("AutoModel", name)
    if not (processor := transformers_models.image_processor(name)):
        raise InputError(f"--guide {name} has no image processor, so it is no image encoder.")
    fields = measured_preprocessing(processor, 3, name, {"image_size": _SIZE, "resize": "squash"})
    probe = backbones.probe(Preprocessing(**fields))
    if lacking := [key for key in missing if not key.startswith("pooler.")]:
        raise InputError(f"--guide {name} lacks the weights {some(lacking, 3)}.")
    tokenizer = transformers_models.tokenizer(name) if hasattr(model, "logit_scale") else None
    read = None if tokenizer is None else partial(_phrase_weights, model, tokenizer)
    return _pooling(name, model.float().eval(), probe), fields, read


@torch.no_grad()
def _phrase_weights(model: Any, tokenizer: Any, phrases: Sequence[str]) -> Tensor:
    # SigLIP pools its last position, so it needs every phrase padded as in training.
    length, weights = model.config.text_config.max_position_embeddings, []
    for start in range(0, len(phrases), _PHRASES_AT_ONCE):
        batch = list(phrases[start : start + _PHRASES_AT_ONCE])
        tokens = tokenizer(
            batch, padding="max_length", max_length=length, truncation=True, return_tensors="pt"
        )
        weights.append(model.get_text_features(**tokens).pooler_output)
    return model.logit_scale.exp() * F.normalize(torch.cat(weights), dim=1)


@torch.no_grad()
def _pooling(name: str, model: Any, probe: Tensor) -> nn.Module:
    if hasattr(model, "text_model") and hasattr(model, "vision_model"):
        return _Pooled(model.vision_model, getattr(model, "visual_projection", None))
    if hasattr(model.config, "mask_ratio"):
        model.config.mask_ratio = 0.0
        return _ClassToken(model)
    # A pooler with weights may be one that no training ever used.
    weightless = not any(key.startswith("pooler.") for key in model.state_dict())
    if weightless and model(pixel_values=probe).get("pooler_output") is not None:
        return _Pooled(model)
    try:
        whole, _ = transformers_models.pretrained("AutoModelForImageClassification", name)
    except InputError:
        whole = None
    if not (whole and (final := find_final_layers(whole.float(), probe))):
        raise InputError(f"--guide {name} has no pooled features: one vector for an image.")
    return cut_off(whole, final)

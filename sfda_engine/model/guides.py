"""A guide: a frozen encoder from elsewhere, whose features only improve pseudo-labels."""

from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

from torch import Tensor, nn

from sfda_engine.data.bank import Encoder
from sfda_engine.data.preprocessing import Preprocessing
from sfda_engine.errors import InputError
from sfda_engine.model import backbones
from sfda_engine.model.digit_nets import DIGIT_NETS
from sfda_engine.model.network import Architecture, Network
from sfda_engine.model.runtime import Runtime

_SIZE = 224


@dataclass(frozen=True)
class Guide:
    """Only the backbone of `network` is used."""

    network: Network
    runtime: Runtime
    encoder: Encoder


class _Pooled(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = getattr(model, "vision_model", model)
        # A pooler with weights may be missing from the checkpoint, and would then be random.
        pooler = getattr(self.model, "pooler", None)
        self._has_pooler = pooler is None or not list(pooler.parameters())

    def forward(self, images: Tensor) -> Tensor:
        outputs = self.model(pixel_values=images)
        pooled = outputs.get("pooler_output") if self._has_pooler else None
        return (outputs.last_hidden_state[:, 0] if pooled is None else pooled).flatten(1)


def load_guide(given: str | nn.Module, beside: Runtime, precision: str) -> Guide:
    """By timm name, or by the `owner/model` or folder of a Transformers model.

    A module must map the adapted model's own inputs to (n, width) features.
    """
    if isinstance(given, nn.Module):
        encoder = backbones.copy_of(given)
        name, preprocessing = backbones.CUSTOM, beside.preprocessing
    else:
        from_transformers = "/" in given and not given.startswith("hf-hub:")
        encoder, fields = (_from_transformers if from_transformers else _from_timm)(given)
        # Squashed, as what lies near the edges counts too.
        name, preprocessing = given, Preprocessing(**{**fields, "resize": "squash"})
    width = backbones.feature_width(encoder.cpu(), preprocessing)
    network = Network(encoder, Architecture(backbone=name, width=width), class_count=2)
    runtime = Runtime.choose(str(beside.device), precision, preprocessing)
    runtime.place(network)
    return Guide(network, runtime, runtime.encoder(network, exact=False))


def _from_timm(name: str) -> tuple[nn.Module, dict[str, Any]]:
    if name in DIGIT_NETS:
        raise InputError(f"--guide {name}: a guide must have pretrained weights.")
    if name.startswith("hf-hub:"):
        model: Any = backbones.build_backbone(name, {}, pretrained=True)
        return model, backbones.timm_preprocessing(model.pretrained_cfg)
    name = backbones.resolve_name(name)
    fields = backbones.usual_preprocessing(name)
    size = min(_SIZE, fields["image_size"])
    encoder = backbones.build_backbone(name, backbones.size_arguments(name, size), pretrained=True)
    return encoder, {**fields, "image_size": size}


def _from_transformers(name: str) -> tuple[nn.Module, dict[str, Any]]:
    if not find_spec("transformers"):
        raise InputError(
            f"--guide {name} needs the `guide` extra. In a clone: pip install '.[guide]'"
        )
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        model = transformers.AutoModel.from_pretrained(name, trust_remote_code=False)
        images, _ = transformers.ImageProcessingMixin.get_image_processor_dict(name)
        config = getattr(model.config, "vision_config", model.config)
        side = images.get("crop_size") or getattr(config, "image_size", _SIZE)
        return _Pooled(model.float()), {
            "image_size": side["height"] if isinstance(side, dict) else side,
            "crop": 0.875,
            "mean": images["image_mean"],
            "std": images["image_std"],
        }
    except (OSError, ValueError, KeyError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"cannot get the image encoder {name} for --guide: {cause}") from error

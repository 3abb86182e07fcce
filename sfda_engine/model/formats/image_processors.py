"""What a Transformers image processor does, found by running it.

Each has its own rules for its settings, such as `crop_pct` and `include_top`.
"""

from collections.abc import Mapping
from itertools import product
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from sfda_engine.data.decoding import decode
from sfda_engine.errors import InputError
from sfda_engine.hooks.preprocessing import Preprocessing, crop_share

_MOST_GREY_LEVELS = 2
"""Pillow's and torchvision's resizing differ by under one, and a crop one pixel off by ten."""
_USUAL_CROP = 0.875


def measured_preprocessing(
    processor: Any, channels: int, origin: str, chosen: Mapping[str, Any]
) -> dict[str, Any]:
    """The fields of `Preprocessing` that give the processor's pixels. The user's `chosen` ones may
    stand in for a resizing that has no equal here."""

    def processed(image: Image.Image) -> Tensor:
        image = image.convert("RGB" if channels == 3 else "L")
        return processor(images=image, return_tensors="pt")["pixel_values"][0].double()

    try:
        plain = [processed(Image.new("RGB", (320, 320), c)) for c in ("black", "white", "red")]
        noise = np.random.default_rng(0).integers(256, size=(75, 100, 3), dtype=np.uint8)
        picture = Image.fromarray(noise).resize((400, 300), Image.Resampling.BILINEAR)
        expected = processed(picture)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(
            f"the image processor of {origin} fails on a plain image: {error}"
        ) from None
    black, white, red = (each.flatten(1).median(dim=1).values for each in plain)
    std = 1 / (white - black)
    fields: dict[str, Any] = {
        "mean": [round(value, 6) + 0.0 for value in (-black * std).tolist()],
        "std": [round(value, 6) for value in std.tolist()],
        "bgr": channels == 3 and int(((red - black) * std).argmax()) == 2,
        "image_size": tuple(expected.shape[1:]),
        "channels": channels,
    }
    side, settings = min(expected.shape[1:]), processor.to_dict()
    sizes = settings.get("size")
    sizes = dict(sizes).values() if isinstance(sizes, Mapping) else [sizes]
    shares = {1, _USUAL_CROP, settings.get("crop_pct") or 1}
    stored = {int(size / share) for size in (side, *filter(None, sizes)) for share in shares}
    trials = [
        {"crop": crop_share(side, each), "resize": resize, "interpolation": interpolation}
        for each, resize, interpolation in product(
            sorted(each for each in stored if side <= each <= 4 * side),
            ("squash", "shorter"),
            ("bilinear", "bicubic", "nearest", "lanczos"),
        )
    ]

    def gap(trial: dict[str, Any]) -> float:
        ours = Preprocessing(**fields, **trial)
        pixels = ours.inputs(torch.tensor(decode(picture, ours))[None])[0]
        return 255 * float(((pixels - expected) * std[:, None, None]).abs().mean())

    if (best := min(trials, key=gap)) and gap(best) <= _MOST_GREY_LEVELS:
        return fields | best
    if {"image_size", "resize"} <= chosen.keys():
        return fields | {"crop": 1.0}
    raise InputError(
        f"the image processor of {origin} resizes or pads in a way that has no equal here. Give "
        "--image-size, --resize and --crop the nearest, and check them with --verify."
    )

"""`--verify`: the model must give its owner's own probabilities for a few images."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from sfda_engine.data.bit_depth import surveyed
from sfda_engine.data.classes import class_finder
from sfda_engine.data.decoding import decode_row
from sfda_engine.data.images import Images
from sfda_engine.data.lists import locate
from sfda_engine.data.source_predictions import SourcePredictions, read_source_predictions
from sfda_engine.errors import InputError, first_line, some
from sfda_engine.model.network import Model

_TOLERANCE = 0.01
"""Between the square roots of probabilities, so that a confident model's small ones count too.
Half precision stays under it."""
_ROUNDING = 5e-5
"""Of probabilities written with four decimals."""
_MOST_IMAGES = 64


@torch.no_grad()
def verify(model: Model, path: Path, sets: Sequence[Images], data_root: str | None) -> str:
    """A line for the plan. The file names images as one of `sets` does, or as a list would."""
    table, preprocessing = read_source_predictions(path), model.preprocessing
    names = list(table.rows)[:_MOST_IMAGES]
    images = _holder(names, path, sets, data_root, model)
    rows = {name: row for row, name in enumerate(images.names)}
    try:
        pixels = [decode_row(images, rows[name], preprocessing, fast=False) for name in names]
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read an image of {path}: {first_line(error)}") from None
    inputs = preprocessing.inputs(torch.from_numpy(np.stack(pixels))).contiguous()
    ours = torch.cat([model.eval()(batch) for batch in inputs.split(8)]).softmax(dim=1)
    theirs = _in_output_order(table, model.classes, names)
    gaps = ((ours - theirs).abs() - _ROUNDING) / (ours.sqrt() + theirs.sqrt()).clamp_min(1e-9)
    if wrong := int((~(gaps.amax(dim=1) <= _TOLERANCE)).sum()):
        row, column = divmod(int(gaps.argmax()), gaps.shape[1])
        raise InputError(
            f"--verify: the model differs from {path} on {wrong} of {len(names)} images. For "
            f"{names[row]} it gives {model.classes[column]} {ours[row, column]:.4f}, not "
            f"{theirs[row, column]:.4f}.\nIts input is {preprocessing.describe()}. Check that "
            "against your code, and then --classes, --weights and --head-activation. Write the "
            "probabilities in eval mode, with four decimals or more."
        )
    return f"the probabilities of {len(names)} images match {path}"


def _holder(
    names: list[str], path: Path, sets: Sequence[Images], data_root: str | None, model: Model
) -> Images:
    for images in (part for each in sets for part in (each, *each.parts)):
        if {*names} <= {*images.names}:
            return images
    files = locate(names, path, Path(data_root) if data_root else None)
    white = model.preprocessing.white_level
    listed = Images(str(path), names, files.__getitem__, [None] * len(names), files=files)
    return surveyed(listed, white if model.preprocessing.clip else None, white)


def _in_output_order(table: SourcePredictions, classes: list[str], names: list[str]) -> Tensor:
    """Columns go by name, or by position if either side only numbers the classes."""
    columns = list(map(class_finder(table.classes), classes))
    numbers = [str(index) for index in range(len(classes))]
    if len(table.classes) == len(classes) and None not in columns:
        return table.of(names)[:, columns]
    if len(table.classes) == len(classes) and numbers in (classes, table.classes):
        return table.of(names)
    raise InputError(
        f"{table.path} has the classes {some(table.classes)}, and the model {some(classes)}."
    )

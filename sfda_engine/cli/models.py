"""`suggest`, `predict`, `evaluate` and `export`."""

import dataclasses
import json
from pathlib import Path
from typing import Annotated, Any

import typer

import sfda_engine
from sfda_engine.cli import options as o
from sfda_engine.cli.options import DATA, option

Model = Annotated[Path, typer.Argument(help="A run's folder, or its model file.")]
Checkpoint = Annotated[str, typer.Argument(help="Anything that `run --checkpoint` takes.")]
Images = Annotated[Path, typer.Argument(help="A folder, a list, CSV or npz file, or one image.")]


def _given(flags: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in flags.items() if value is not None}


def suggest(
    checkpoint: Annotated[
        str, option(DATA, "Anything that `run --checkpoint` takes.", metavar="MODEL")
    ],
    target: o.Target,
    count: Annotated[int, option(None, "How many images to ask about. Default: 10.")] = 10,
    labeled_target: Annotated[
        list[Path] | None, option(DATA, "Earlier rounds' CSV files, filled in. Repeatable.")
    ] = None,
    out: Annotated[
        Path, option(None, "The CSV file, with its page beside it. Default: labels.csv.")
    ] = Path("labels.csv"),
    overwrite: o.Overwrite = False,
    embed_photos: Annotated[
        bool, option(None, "Put the photos in the page, to label elsewhere.", "--embed-photos")
    ] = False,
    backbone: o.Backbone = None,
    backbone_argument: o.BackboneArgument = None,
    weights: o.Weights = None,
    head_activation: o.HeadActivation = None,
    classes: o.Classes = None,
    verify: o.Verify = None,
    data_root: o.DataRoot = None,
    image_size: o.ImageSize = None,
    mean: o.Mean = None,
    std: o.Std = None,
    crop: o.Crop = None,
    resize: o.Resize = None,
    interpolation: o.Interpolation = None,
    flip: o.Flip = None,
    bgr: o.Bgr = None,
    white_level: o.WhiteLevel = None,
    seed: o.Seed = None,
    device: o.Device = None,
    quiet: o.Quiet = False,
) -> None:
    """Choose the images most worth labelling, and write a page to label them on."""
    sfda_engine.suggest(**_given(locals()))


def predict(
    model: Checkpoint,
    images: Images,
    out: Annotated[Path | None, option(None, "The CSV file to write. Default: stdout.")] = None,
    probabilities: Annotated[
        bool, option(None, "Write a column a class, not the label.", "--probabilities")
    ] = False,
    overwrite: o.Overwrite = False,
    backbone: o.Backbone = None,
    backbone_argument: o.BackboneArgument = None,
    weights: o.Weights = None,
    head_activation: o.HeadActivation = None,
    classes: o.Classes = None,
    data_root: o.DataRoot = None,
    image_size: o.ImageSize = None,
    mean: o.Mean = None,
    std: o.Std = None,
    crop: o.Crop = None,
    resize: o.Resize = None,
    interpolation: o.Interpolation = None,
    bgr: o.Bgr = None,
    white_level: o.WhiteLevel = None,
    device: o.Device = None,
) -> None:
    """Label images with a run's model, or with any checkpoint."""
    predictions = sfda_engine.predict(**_given(locals()))
    if out is None:
        typer.echo(predictions.csv(), nl=False)
    else:
        typer.echo(f"Wrote {len(predictions.paths):,} predictions to {out}.", err=True)


def evaluate(
    model: Checkpoint,
    images: Images,
    as_json: o.Json = False,
    backbone: o.Backbone = None,
    backbone_argument: o.BackboneArgument = None,
    weights: o.Weights = None,
    head_activation: o.HeadActivation = None,
    classes: o.Classes = None,
    data_root: o.DataRoot = None,
    image_size: o.ImageSize = None,
    mean: o.Mean = None,
    std: o.Std = None,
    crop: o.Crop = None,
    resize: o.Resize = None,
    interpolation: o.Interpolation = None,
    bgr: o.Bgr = None,
    white_level: o.WhiteLevel = None,
    device: o.Device = None,
) -> None:
    """Score a run's model, or any checkpoint, on labelled images."""
    scores = sfda_engine.evaluate(**_given({**locals(), "as_json": None}))
    if as_json:
        typer.echo(json.dumps(dataclasses.asdict(scores), indent=2))
        return
    width = max(map(len, scores.per_class))
    for name, accuracy in scores.per_class.items():
        typer.echo(f"{name:<{width}}  {accuracy:5.1f}")
    typer.echo(
        f"Accuracy {scores.accuracy:.1f}% on {scores.images:,} images; "
        f"the mean over classes is {scores.mean_class_accuracy:.1f}%."
    )


def export(
    model: Model,
    format: Annotated[str, option(None, "What to write.", metavar="state-dict|onnx")],
    out: Annotated[
        Path, option(None, "A .pt, .safetensors or .onnx file, or a folder if it came as one.")
    ],
    overwrite: o.Overwrite = False,
    force: Annotated[bool, option(None, "Export a run whose verdict is worse.", "--force")] = False,
) -> None:
    """Write a saved model in a form that your serving code loads."""
    sfda_engine.export(model, format=format, out=out, overwrite=overwrite, force=force)
    from sfda_engine.model.storage import read_saved

    typer.echo(f"Wrote {out}. {read_saved(model).serving_notes()}", err=True)

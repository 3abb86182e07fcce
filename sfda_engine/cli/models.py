"""`predict`, `evaluate` and `export`."""

import dataclasses
import json
from pathlib import Path
from typing import Annotated

import typer

import sfda_engine
from sfda_engine.cli import options as o
from sfda_engine.cli.options import option

Model = Annotated[Path, typer.Argument(help="A run's folder, or its model file.")]
Images = Annotated[Path, typer.Argument(help="A folder, a list, CSV or npz file, or one image.")]


def predict(
    model: Model,
    images: Images,
    out: Annotated[Path | None, option(None, "The CSV file to write. Default: stdout.")] = None,
    probabilities: Annotated[
        bool, option(None, "Write a column a class, not the label.", "--probabilities")
    ] = False,
    overwrite: o.Overwrite = False,
    data_root: o.DataRoot = None,
    device: o.Device = None,
) -> None:
    """Label images with a saved model."""
    predictions = sfda_engine.predict(
        model,
        images,
        out=out,
        probabilities=probabilities,
        overwrite=overwrite,
        data_root=data_root,
        device=device or "auto",
    )
    if out is None:
        typer.echo(predictions.csv(), nl=False)
    else:
        typer.echo(f"Wrote {len(predictions.paths):,} predictions to {out}.", err=True)


def evaluate(
    model: Model,
    images: Images,
    as_json: o.Json = False,
    data_root: o.DataRoot = None,
    device: o.Device = None,
) -> None:
    """Score a saved model on labelled images."""
    scores = sfda_engine.evaluate(model, images, data_root=data_root, device=device or "auto")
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
    out: Annotated[Path, option(None, "The file to write: .pt, .safetensors or .onnx.")],
    overwrite: o.Overwrite = False,
    force: Annotated[bool, option(None, "Export a run whose verdict is worse.", "--force")] = False,
) -> None:
    """Write a saved model in a form that your serving code loads."""
    sfda_engine.export(model, format=format, out=out, overwrite=overwrite, force=force)
    from sfda_engine.model.storage import serving_notes

    typer.echo(f"Wrote {out}. {serving_notes(model)}", err=True)

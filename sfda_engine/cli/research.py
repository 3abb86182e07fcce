"""`benchmark` and `report`."""

from pathlib import Path
from typing import Annotated

import typer

import sfda_engine
from sfda_engine.benchmarking.suites import SUITES
from sfda_engine.cli import options as o
from sfda_engine.cli.options import DATA, RECIPE, RUNNING, option


def benchmark(
    data: Annotated[Path | None, option(DATA, "The folder that holds the suite's domains.")] = None,
    method: Annotated[
        list[str] | None,
        o.plugin_option(
            RECIPE, "A row: a plugin, or in quotes `NAME: PLUGIN ... KEY=VALUE ...`. Repeatable."
        ),
    ] = None,
    suite: Annotated[
        str | None,
        option(DATA, f"{', '.join(SUITES)}. Default: folder, for any domains.", metavar="NAME"),
    ] = None,
    task: Annotated[
        list[str] | None,
        option(DATA, "Only this task, such as A:W. Repeatable.", metavar="FROM:TO"),
    ] = None,
    protocol: Annotated[
        str | None,
        option(
            DATA, "closed (the default), partial, open, multi-source or online.", metavar="NAME"
        ),
    ] = None,
    shared_classes: Annotated[
        int | None, option(DATA, "For partial and open: both domains have the first so many.")
    ] = None,
    order: Annotated[
        str | None,
        option(DATA, "For online: how images come. Default: shuffled.", metavar="listed|shuffled"),
    ] = None,
    checkpoint: Annotated[
        list[str] | None,
        option(DATA, "A domain's source model, if not trained here.", metavar="[DOMAIN=]MODEL"),
    ] = None,
    backbone: o.Backbone = None,
    backbone_argument: o.BackboneArgument = None,
    weights: o.Weights = None,
    head_activation: o.HeadActivation = None,
    classes: o.Classes = None,
    shots: Annotated[
        int | None, option(DATA, "Target labels a class, for the methods that can use them.")
    ] = None,
    labels: Annotated[
        str | None,
        option(DATA, "A budget of target labels, spent through suggest.", metavar="N|N%"),
    ] = None,
    image_size: o.ImageSize = None,
    mean: o.Mean = None,
    std: o.Std = None,
    crop: o.Crop = None,
    resize: o.Resize = None,
    interpolation: o.Interpolation = None,
    flip: o.Flip = None,
    bgr: o.Bgr = None,
    white_level: o.WhiteLevel = None,
    preset: o.Preset = None,
    config: o.ConfigFile = None,
    set: Annotated[
        list[str] | None,
        option(RECIPE, "Change a setting, or sweep it with commas.", metavar="NAME.KEY=A,B"),
    ] = None,
    epochs: o.Epochs = None,
    depth: o.Depth = None,
    guide: o.Guide = None,
    class_descriptions: o.ClassDescriptions = None,
    class_prior: o.ClassPrior = None,
    seeds: Annotated[
        int | None, option(RUNNING, "How many runs each cell has. Default: 3.")
    ] = None,
    per_class: Annotated[
        bool | None, option(RUNNING, "Add a column for each class.", "--per-class")
    ] = None,
    against: Annotated[
        str | None, option(RUNNING, "Add a paired test against this row.", metavar="ROW")
    ] = None,
    device: o.Device = None,
    devices: Annotated[
        int | None, option(RUNNING, "Run this many cells at once, each on its own GPU if any.")
    ] = None,
    precision: o.Precision = None,
    out: Annotated[
        Path | None, option(RUNNING, "Where to work and resume. Default: runs/benchmark-SUITE.")
    ] = None,
    quiet: o.Quiet = False,
) -> None:
    """Fill a table of tasks × methods × seeds. Run it again to resume or extend it."""
    flags = {name: value for name, value in locals().items() if value is not None}
    if sfda_engine.benchmark(**flags).failures:
        raise typer.Exit(1)


def report(
    runs: Annotated[list[Path], typer.Argument(help="Finished runs' folders.")],
    out: Annotated[Path, option(None, "The page. Default: comparison.html.")] = Path(
        "comparison.html"
    ),
    overwrite: o.Overwrite = False,
) -> None:
    """Compare runs on one page."""
    for result in sfda_engine.report(runs, out=out, overwrite=overwrite):
        scores = (result.accuracy_before, result.accuracy_after)
        shown = " → ".join(f"{score:.1f}%" for score in scores if score is not None)
        guide = f", with the guide {result.guide}" if result.guide else ""
        typer.echo(f"{result.folder}: {result.verdict}, {shown or 'no labels'}{guide}")
    typer.echo(f"Wrote {out}.", err=True)

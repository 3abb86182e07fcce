"""`benchmark` and `report`."""

from pathlib import Path
from typing import Annotated

import typer

import sfda_engine
from sfda_engine.benchmarking.suites import SUITES
from sfda_engine.cli import options as o
from sfda_engine.cli.options import DATA, RECIPE, RUNNING, option


def benchmark(
    data: Annotated[Path, option(DATA, "The folder that holds the suite's domains.")],
    method: Annotated[
        list[str], o.plugin_option(RECIPE, "A row: a plugin, or several in quotes. Repeatable.")
    ],
    suite: Annotated[
        str,
        option(DATA, f"{', '.join(SUITES)} (the default: any folder of domains).", metavar="NAME"),
    ] = "folder",
    task: Annotated[
        list[str] | None,
        option(DATA, "Only this task, such as A:W. Repeatable.", metavar="FROM:TO"),
    ] = None,
    backbone: o.Backbone = None,
    shots: Annotated[
        int | None, option(DATA, "Target labels a class, for the methods that can use them.")
    ] = None,
    image_size: o.ImageSize = None,
    flip: o.Flip = None,
    preset: o.Preset = None,
    set: Annotated[
        list[str] | None,
        option(RECIPE, "Change a setting, or sweep it with commas.", metavar="NAME.KEY=A,B"),
    ] = None,
    epochs: o.Epochs = None,
    depth: o.Depth = None,
    guide: o.Guide = None,
    class_prior: o.ClassPrior = None,
    seeds: Annotated[int, option(RUNNING, "How many runs each cell has. Default: 3.")] = 3,
    device: o.Device = None,
    devices: o.Devices = None,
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

"""`run` and `train-source`."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from sfda_engine.cli import options as o
from sfda_engine.cli.options import DATA, RECIPE, RUNNING, option


def run(
    plugin: Annotated[
        list[str] | None,
        o.plugin_option(
            RECIPE, "A method, parts of one, or a .py file. Repeat it to compose. Default: auto."
        ),
    ] = None,
    checkpoint: Annotated[
        list[str] | None,
        option(
            DATA, "A run, weights, a folder or a hub name. Repeat for an ensemble.", metavar="MODEL"
        ),
    ] = None,
    backbone: o.Backbone = None,
    backbone_argument: o.BackboneArgument = None,
    weights: o.Weights = None,
    head_activation: o.HeadActivation = None,
    classes: o.Classes = None,
    verify: o.Verify = None,
    target: o.Target = None,
    source: Annotated[
        list[Path] | None,
        option(DATA, "Labelled images to train the source model on. Repeat for an ensemble."),
    ] = None,
    source_validation: o.SourceValidation = None,
    source_predictions: Annotated[
        Path | None, option(DATA, "Another model's probabilities for the target, in its place.")
    ] = None,
    labeled_target: Annotated[
        list[Path] | None, option(DATA, "A few labelled target images to train on. Repeatable.")
    ] = None,
    shots: Annotated[
        int | None, option(DATA, "Draw that many a class from a labelled target instead.")
    ] = None,
    eval: o.Eval = None,
    data_root: o.DataRoot = None,
    open_set: Annotated[
        bool | None, option(DATA, "The target has new classes: label them unknown.", "--open-set")
    ] = None,
    online: o.Online = None,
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
    set: o.Set = None,
    epochs: o.Epochs = None,
    batch_size: o.BatchSize = None,
    learning_rate: o.LearningRate = None,
    depth: o.Depth = None,
    guide: o.Guide = None,
    class_descriptions: o.ClassDescriptions = None,
    class_prior: o.ClassPrior = None,
    guard: Annotated[
        str | None,
        option(RECIPE, "Off: watch and log, but never stop or fall back.", metavar="on|off"),
    ] = None,
    budget: o.Budget = None,
    seed: o.Seed = None,
    device: o.Device = None,
    devices: o.Devices = None,
    precision: o.Precision = None,
    out: o.Out = None,
    report: Annotated[
        bool | None,
        option(RUNNING, "Write report.html.", "--report/--no-report"),
    ] = None,
    embed_photos: Annotated[
        bool | None,
        option(RUNNING, "Put some photos in the report, not links to them.", "--embed-photos"),
    ] = None,
    profile: o.Profile = None,
    resume: o.Resume = None,
    quiet: o.Quiet = False,
) -> None:
    """Adapt a model to new images. With no model and no data, run the built-in demo."""
    _launch(dict(locals()), adapting=True)


def train_source(
    source: Annotated[
        Path | None, option(DATA, "Labelled images: a folder, a list or CSV file, or an npz file.")
    ] = None,
    backbone: o.Backbone = None,
    classes: o.Classes = None,
    source_validation: o.SourceValidation = None,
    eval: o.Eval = None,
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
    preset: o.Preset = None,
    config: o.ConfigFile = None,
    set: o.Set = None,
    epochs: o.Epochs = None,
    batch_size: o.BatchSize = None,
    learning_rate: o.LearningRate = None,
    depth: o.Depth = None,
    budget: o.Budget = None,
    seed: o.Seed = None,
    device: o.Device = None,
    devices: o.Devices = None,
    precision: o.Precision = None,
    out: o.Out = None,
    profile: o.Profile = None,
    resume: o.Resume = None,
    quiet: o.Quiet = False,
) -> None:
    """Train a source model on labelled images."""
    _launch(dict(locals()), adapting=False)


def _launch(flags: dict[str, Any], adapting: bool) -> None:
    from sfda_engine.api.request import request
    from sfda_engine.progress import Reporter

    out, config, resume, quiet = (flags.pop(name) for name in ("out", "config", "resume", "quiet"))
    asked = request(flags, out, config, resume, adapting)
    try:
        from sfda_engine.api.adaptation import execute

        execute(asked, Reporter(quiet))
    except (KeyboardInterrupt, OSError) as error:
        print(f"Error: {error}" if isinstance(error, OSError) else "Interrupted.", file=sys.stderr)
        if asked.folder.config.exists():
            print(f"To go on: sfda-engine run --resume {asked.folder.path}", file=sys.stderr)
        raise typer.Exit(1) from None

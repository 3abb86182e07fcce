"""Options that several commands share."""

from pathlib import Path
from typing import Annotated, Any

import typer

DATA, IMAGES, RECIPE, RUNNING = "Model and data", "Images", "Recipe", "Running"


def option(panel: str | None, text: str, *names: str, metavar: str | None = None) -> Any:
    return typer.Option(
        *names, help=text, rich_help_panel=panel, metavar=metavar, show_default=False
    )


def plugin_names(incomplete: str) -> list[str]:
    from sfda_engine.plugin.discovery import installed

    return [name for name in installed() if name.startswith(incomplete)]


def plugin_option(panel: str, text: str) -> Any:
    return typer.Option(
        help=text,
        rich_help_panel=panel,
        metavar="NAME[:PARTS]",
        show_default=False,
        autocompletion=plugin_names,
    )


Backbone = Annotated[
    str | None,
    option(DATA, "A timm or torchvision name, or lenet or dtn. Default: resnet50.", metavar="NAME"),
]
BackboneArgument = Annotated[
    list[str] | None,
    option(DATA, "For timm or torchvision to build it with. Repeatable.", metavar="KEY=VALUE"),
]
Weights = Annotated[
    str | None, option(DATA, "Which of a checkpoint's to take. Default: ema.", metavar="ema|plain")
]
HeadActivation = Annotated[
    str | None,
    option(DATA, "In a head of your own: relu (the default), gelu, silu, none, …", metavar="NAME"),
]
Classes = Annotated[Path | None, option(DATA, "Class names in output order: one a line, or JSON.")]
Verify = Annotated[
    Path | None, option(DATA, "Your own code's probabilities, which the model must reproduce.")
]
Target = Annotated[
    list[Path] | None,
    option(DATA, "The new images: a folder, a list, CSV or npz file. Repeat to pool."),
]
SourceValidation = Annotated[
    Path | None, option(DATA, "Choose the source model on this, not on a held-out tenth.")
]
Eval = Annotated[list[Path] | None, option(DATA, "A labelled set that is only scored. Repeatable.")]
Online = Annotated[
    str | None,
    option(
        DATA,
        "Take the target once, in this order, scoring each batch before learning from it.",
        metavar="listed|shuffled",
    ),
]
DataRoot = Annotated[Path | None, option(DATA, "The folder that holds a list file's images.")]

ImageSize = Annotated[
    str | None,
    option(IMAGES, "The network's input in pixels: a side, or HEIGHTxWIDTH.", metavar="SIZE"),
]
Mean = Annotated[str | None, option(IMAGES, "To subtract, from 0 to 1.", metavar="R,G,B")]
Std = Annotated[str | None, option(IMAGES, "To divide by, from 0 to 1.", metavar="R,G,B")]
Crop = Annotated[
    float | None, option(IMAGES, "The share of the resized side that is kept: 224/256 is 0.875.")
]
Resize = Annotated[
    str | None,
    option(IMAGES, "Squash to a square, or scale the shorter side.", metavar="squash|shorter"),
]
Interpolation = Annotated[
    str | None, option(IMAGES, "nearest, bilinear, bicubic or lanczos.", metavar="NAME")
]
Flip = Annotated[
    bool | None, option(IMAGES, "Mirror images in training. Off for digits.", "--flip/--no-flip")
]
Bgr = Annotated[bool | None, option(IMAGES, "The model takes blue first, as from OpenCV.", "--bgr")]
WhiteLevel = Annotated[
    int | None, option(IMAGES, "White, past 8 bits: 4095 for 12. Default: found for each set.")
]

Preset = Annotated[
    list[str] | None,
    option(RECIPE, "A paper's settings, such as digits or office31. Repeatable.", metavar="NAME"),
]
ConfigFile = Annotated[Path | None, option(RECIPE, "Options in a TOML file; flags beat it.")]
Set = Annotated[
    list[str] | None,
    option(RECIPE, "Change a plugin's or stage's setting. Repeatable.", metavar="NAME.KEY=VALUE"),
]
Epochs = Annotated[int | None, option(RECIPE, "Of the main stage. Default: by the data's size.")]
BatchSize = Annotated[int | None, option(RECIPE, "Of the main stage.")]
LearningRate = Annotated[float | None, option(RECIPE, "Of the main stage.")]
Depth = Annotated[
    str | None,
    option(
        RECIPE,
        "Train everything, the backbone's last N stages, or (far faster) only the head. "
        "Default: the plugin's.",
        metavar="all|N|head",
    ),
]
Guide = Annotated[
    str | None,
    option(RECIPE, "A frozen timm or Hugging Face encoder that improves labels.", metavar="NAME"),
]
ClassDescriptions = Annotated[
    Path | None, option(RECIPE, "Lines of `name: phrase`, which the guide reads for the names.")
]
ClassPrior = Annotated[
    str | None,
    option(RECIPE, "How common each class is. Default: auto.", metavar="auto|uniform|FILE"),
]
Budget = Annotated[
    str | None, option(RECIPE, "Shorten training to end within, say, 10m.", metavar="TIME")
]

Seed = Annotated[int | None, option(RUNNING, "The same seed repeats a run. Default: 0.")]
Device = Annotated[
    str | None, option(RUNNING, "cpu, mps, cuda or cuda:N. Default: a GPU if one works.")
]
Devices = Annotated[
    int | None, option(RUNNING, "Share the work among this many processes or GPUs.")
]
Precision = Annotated[
    str | None,
    option(RUNNING, "float32 or bfloat16. Default: bfloat16 where it is faster.", metavar="NAME"),
]
Profile = Annotated[
    bool | None, option(RUNNING, "Write a torch.profiler trace of each stage's start.", "--profile")
]
Out = Annotated[Path | None, option(RUNNING, "The run's folder. Default: a new one under runs/.")]
Resume = Annotated[Path | None, option(RUNNING, "Finish an interrupted run.", metavar="RUN")]
Quiet = Annotated[bool, option(RUNNING, "Print nothing but errors.", "--quiet")]
Overwrite = Annotated[bool, option(None, "Replace --out if it exists.", "--overwrite")]
Json = Annotated[bool, option(None, "Print JSON.", "--json")]

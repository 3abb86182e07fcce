"""The `sfda-engine` command, and its exit status: 0 done, 2 bad input, 1 anything else."""

import gc
import io
import signal
import sys

import typer

from sfda_engine import heap
from sfda_engine.cli import models, plugins, research, runs
from sfda_engine.errors import InputError, PluginError, TrainingError

app = typer.Typer(
    help="Adapt a trained image classifier to a new domain from unlabelled images.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
for command in (
    runs.run,
    models.suggest,
    runs.train_source,
    models.predict,
    models.evaluate,
    models.export,
    research.report,
    research.benchmark,
    plugins.list_plugins,
    plugins.show_plugin,
    plugins.new_plugin,
):
    app.command()(command)


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # torch and timm make a million lasting objects. A full collection of them takes a second.
    gc.set_threshold(*gc.get_threshold()[:2], 1000)
    heap.own_process()
    if isinstance(sys.stdout, io.TextIOWrapper):  # Windows pipes have no Greek, nor most names.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="sfda-engine")
    except (InputError, PluginError, TrainingError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)

"""Runs that the scripts beside this file make only once."""

import shutil

import sfda_engine


def finished(function, out, *arguments, **options):
    """The result of `adapt` or `train_source` in `out`. An adapted model is not kept."""
    if not (out / "summary.json").exists():
        shutil.rmtree(out, ignore_errors=True)
        function(*arguments, out=out, quiet=True, report=False, **options)
        if function is sfda_engine.adapt:
            (out / "model.safetensors").unlink()
    return sfda_engine.Result.load(out)

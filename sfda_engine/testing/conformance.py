"""Running a plugin on toy data, to see that it keeps the engine's promises."""

import json
import os
import tempfile
from collections.abc import Mapping
from functools import cache
from itertools import count
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from sfda_engine.api.adaptation import adapt, train_source
from sfda_engine.api.options import resolve
from sfda_engine.api.recipe import RunRecipe, rehearsal
from sfda_engine.errors import PluginError, some
from sfda_engine.hooks.marks import ADAPT, SOURCE
from sfda_engine.model.storage import MODEL_FILE
from sfda_engine.plugin.selection import needs
from sfda_engine.results.folder import RunFolder
from sfda_engine.results.snapshots import Snapshots
from sfda_engine.testing import learner, toy

Weights = dict[str, Tensor]
_SIZE = 72
_SOURCE = toy.stripes(2 * _SIZE, seed=0)


def check_plugin(
    plugin: str | os.PathLike[str],
    *,
    settings: Mapping[str, Any] | None = None,
    trains: bool = True,
) -> None:
    """Raise `AssertionError`, saying what is wrong, unless the plugin keeps the rules.

    It must train, repeat under a seed, ignore the target's labels, resume to the same weights
    after an interruption at every epoch, and run with only what its manifest says that it needs.
    The check takes a few seconds, on the CPU, and needs no download.

    Args:
        plugin: As for `--plugin`.
        settings: As for `--set`.
        trains: False for a plugin that is meant to change no weight, such as a logger.
    """
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, SFDA_CACHE=folder),
    ):
        bench = Bench(Path(folder), [os.fspath(plugin)], settings or {})
        name = os.fspath(plugin)
        try:
            first = bench.run()
        except PluginError as error:
            raise AssertionError(f"{name} fails. {error}") from error
        _require(
            _same(first, bench.source_weights) != trains,
            f"{name} changed no weight" if trains else f"{name} changed the weights",
        )
        undeclared = bench.logged_terms() - bench.declared_terms
        _require(not undeclared, f"{name}'s manifest leaves {some(undeclared)} out of `terms`")
        _require(
            _same(first, bench.run()),
            f"{name} does not repeat under a seed. Draw from torch's, numpy's or random's global "
            "generator, and keep nothing in globals",
        )
        _require(
            _same(first, bench.run(target=bench.shuffled_target)),
            f"{name} depends on the target's true labels, which may only ever score",
        )
        _require(
            _same(first, bench.run_interrupted()),
            f"{name} resumes to other weights. Keep all that it remembers in its `state` hook",
        )
        if not needs(bench.selections, "pixels"):
            try:
                bench.run(depth="head", set=bench.short("head"))
            except PluginError as error:
                raise AssertionError(
                    f"{name} fails at --depth head. If it must see images, add `pixels` to its "
                    f"manifest's `needs`. {error}"
                ) from error


class Bench:
    """Toy data, a source model, and short runs of some plugins with just what they need."""

    def __init__(self, folder: Path, plugins: list[str], settings: Mapping[str, Any]) -> None:
        self._folder, self._settings, self._numbers = folder, settings, count()
        source = toy.save(folder / "source.npz", *_SOURCE)
        images, labels = toy.stripes(_SIZE, seed=1, shifted=True)
        shuffled = np.random.default_rng(0).permutation(labels)
        self.shuffled_target = toy.save(folder / "shuffled.npz", images, shuffled)
        # Toy data is no fair test of whether a method helps, so the guard must not undo its work.
        common = {"device": "cpu", "quiet": True, "report": False, "guard": "off"}
        model = folder / MODEL_FILE
        model.write_bytes(_source_model())
        self.source_weights = _weights(folder)

        self._recipe = RunRecipe(resolve({"plugin": plugins, "target": "toy"}, None, ADAPT))
        hooks = self._recipe.composition.hooks
        if all(hook.plugin == SOURCE for hook in (*hooks("losses"), *hooks("stages"))):
            plugins = [*plugins, learner.__file__]
        options = resolve({"plugin": plugins, "target": "toy", "set": settings}, None, ADAPT)
        self._recipe, self.selections = RunRecipe(options), options.selections
        self.declared_terms = {term for each in self.selections for term in each.manifest.terms}
        self.options: dict[str, Any] = common | {
            "plugin": plugins,
            "checkpoint": model,
            "target": toy.save(folder / "target.npz", images, labels),
            "depth": "all",
            "set": self.short("all"),
        }
        if needs(self.selections, "source"):
            self.options["source"] = source
        if needs(self.selections, "labeled_target"):
            taught = toy.stripes(2 * toy.CLASSES, seed=2, shifted=True)
            self.options["labeled_target"] = toy.save(folder / "taught.npz", *taught)
        if any("guide" in each.manifest.needs for each in self.selections):
            self.options["guide"] = nn.Flatten()

    def short(self, depth: Any) -> dict[str, Any]:
        """Settings that cut every stage to two epochs of two steps."""
        sizes = dict.fromkeys(("source", "target"), _SIZE)
        sizes |= {"labeled_target": 6} if needs(self.selections, "labeled_target") else {}
        setup = rehearsal(sizes, depth, small_backbone=True)
        lengths = {"epochs": 2, "steps_per_epoch": 2, "batch_size": 12}
        stages = [planned.stage.name for planned in self._recipe.plan(setup)]
        return {f"{s}.{key}": n for s in stages for key, n in lengths.items()} | {**self._settings}

    def run(self, **changes: Any) -> Weights:
        self.last = self._folder / f"run-{next(self._numbers)}"
        return _weights(adapt(out=self.last, **self.options | changes).folder)

    def run_interrupted(self) -> Weights:
        save = Snapshots.save

        def save_and_stop(snapshots: Snapshots, state: dict[str, Any]) -> None:
            save(snapshots, state)
            raise _Interrupted

        objects: dict[str, Any] = {"guide": self.options.get("guide"), "quiet": True}
        with mock.patch.multiple(Snapshots, save=save_and_stop, due=True):
            try:
                return self.run()
            except _Interrupted:
                while True:
                    try:
                        return _weights(adapt(resume=self.last, **objects).folder)
                    except _Interrupted:
                        continue

    def logged_terms(self) -> set[str]:
        records = map(json.loads, RunFolder(self.last).metrics.read_text().splitlines())
        return {term for record in records if record["stage"] == ADAPT for term in record["losses"]}


@cache
def _source_model() -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        source, out = toy.save(Path(folder, "source.npz"), *_SOURCE), Path(folder, SOURCE)
        train_source(
            source, backbone="lenet-bn", image_size=16, epochs=15, device="cpu", out=out, quiet=True
        )
        return (out / MODEL_FILE).read_bytes()


class _Interrupted(BaseException):
    pass


def _weights(run: Path) -> Weights:
    return {
        key: value.clone() for key, value in safetensors.torch.load_file(run / MODEL_FILE).items()
    }


def _same(first: Weights, second: Weights) -> bool:
    return first.keys() == second.keys() and all(torch.equal(first[k], second[k]) for k in first)


def _require(holds: bool, otherwise: str) -> None:
    if not holds:
        raise AssertionError(f"{otherwise}.")

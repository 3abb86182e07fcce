import csv
import dataclasses
from statistics import fmean, stdev

import numpy as np
import pytest
import torch
from torch import nn

import sfda_engine
from helpers import BRIEF, image_tree, plugin_file, scores
from sfda_engine import InputError, Result
from sfda_engine.benchmarking import formats, grid
from sfda_engine.benchmarking.suites import SUITES
from sfda_engine.benchmarking.table import Line, Score, Table, ensemble_pick
from sfda_engine.benchmarking.tasks import find_tasks
from sfda_engine.progress import Reporter
from sfda_engine.results import snapshots
from sfda_engine.testing import toy


def test_a_cell_is_the_mean_and_spread_of_its_runs_last_models(fill, tmp_path):
    table = fill(method=["shot dipe:partition,update"])
    assert table.columns == ["day→dusk", "dusk→day", "mean"]
    runs = [Result.load(path).accuracy_after for path in tmp_path.glob("out/cells/day-to-dusk/*/*")]
    score = table.lines[0].scores["day→dusk"]
    assert (score.mean, score.spread) == (fmean(runs), stdev(runs))
    with (tmp_path / "out/table.csv").open() as file:
        assert float(next(csv.DictReader(file))["day→dusk"]) == pytest.approx(fmean(runs), abs=0.01)
    assert len(list(tmp_path.glob("out/**/model.safetensors"))) == 4  # Two sources, two seeds.


def test_stopped_half_way_it_gives_the_same_table_and_repeats_nothing(fill, monkeypatch):
    expected, saves, save = scores(fill("whole")), iter(range(1000)), snapshots.Snapshots.save

    def stopping(*arguments):
        save(*arguments)
        if next(saves) in (0, 6):
            raise KeyboardInterrupt

    monkeypatch.setattr(snapshots, "WORK_PER_SAVE", 0)
    monkeypatch.setattr(snapshots.Snapshots, "save", stopping)
    for _ in ("in a source model", "in a cell"):
        with pytest.raises(KeyboardInterrupt):
            fill()
    assert scores(fill()) == expected
    monkeypatch.setattr(grid, "execute", None)
    assert scores(fill()) == expected
    with pytest.raises(InputError, match="another image_size"):
        fill(image_size=20)


def test_a_failed_cell_stops_no_other(fill, tmp_path):
    broken = plugin_file(tmp_path, "@hookimpl\ndef losses(self):\n    return 1 / 0\n")
    table = fill(method=[broken, "shot"], seeds=1)
    assert [line.scores["mean"] is None for line in table.lines] == [True, False]
    assert "plugin mine, hook losses" in table.failures[0]
    assert "failed" in (tmp_path / "out/table.md").read_text()


def test_a_sweep_shows_the_label_free_pick_beside_the_oracle(fill):
    sweep = ["source.epochs=2", "shot.entropy_weight=0,1,3"]
    found = scores(fill(set=sweep, seeds=1, task="day:dusk"))
    variants = [found.pop(f"shot shot.entropy_weight={value}")["mean"].mean for value in (0, 1, 3)]
    assert found.pop("shot (oracle: picked by labels)")["mean"].mean == max(variants)
    assert found.pop("shot (picked by EnsV)")["mean"].mean in variants
    assert list(found) == ["source-only"]


def test_ensv_picks_the_candidate_nearest_the_consensus():
    candidates = torch.eye(2)[torch.tensor([[1, 0, 0], [0, 0, 0], [0, 0, 1]])]
    assert ensemble_pick(list(candidates)) == 1


def test_guided_rows_stand_apart(fill, monkeypatch, tmp_path):
    from sfda_engine.model import guides

    served = {"image_size": 16, "mean": [0.5], "std": [0.5]}
    monkeypatch.setattr(guides, "_from_timm", lambda _: (nn.Flatten(), served))
    table = fill(method=["colearn", "auto", "shot"], guide="any", seeds=1, task="day:dusk")
    assert [(line.title, line.guide) for line in table.lines] == [
        *(("auto", None), ("shot", None), ("colearn", "any"), ("auto", "any"))
    ]
    assert not table.failures
    assert "**With the guide any**" in (tmp_path / "out/table.md").read_text()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": ["shot", "dpie"]}, "Did you mean 'dipe'"),
        ({"method": "rotation", "depth": "head"}, "needs pixels"),
        ({"set": ["shot.entropy_wieght=1,2"]}, "Did you mean 'shot.entropy_weight'"),
        ({"set": ["shot.entropy_weight=1,-2"]}, "cannot be '-2'"),
        ({"task": "day:night"}, "unknown task"),
        ({"suite": "office-home"}, "Get it from https://"),
    ],
)
def test_a_slip_costs_no_training(fill, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        fill(**options)
    assert not (tmp_path / "out").exists()


def small_tree(suite, folder):
    """The suite's official layout, with stripes for images."""
    folder.mkdir()
    for seed, (name, _) in enumerate(suite.domains.values()):
        if suite.layout == "npz":
            for part in ("train", "test"):
                toy.save(folder / f"{name}_{part}.npz", *toy.stripes(12, seed))
            continue
        inner = "images" if suite.title == "Office-31" else ""
        files = sorted(image_tree(folder / name / inner, 24, seed).glob("*/*"))
        lines = [f"{path.relative_to(folder)} {int(path.stem) % 3}" for path in files]
        if suite.layout == "lists":
            (folder / f"{name}_train.txt").write_text("\n".join(lines[::2]))
            (folder / f"{name}_test.txt").write_text("\n".join(lines[1::2]))
    return folder


@pytest.mark.parametrize(
    ("name", "tasks"),
    [
        ("digits", 3),
        ("office31", 6),
        ("office-home", 12),
        ("office-caltech", 12),
        ("visda", 1),
        ("domainnet", 30),
        ("pacs", 12),
    ],
)
def test_every_suite_runs_in_its_layout_and_checks_its_counts(tmp_path, capsys, name, tasks):
    data = small_tree(SUITES[name], tmp_path / "data")
    table = sfda_engine.benchmark(
        name, data=data, method="shot", seeds=1, out=tmp_path / "out", **BRIEF
    )
    assert (len(table.columns) - 1, table.failures, len(table.lines)) == (tasks, [], 1)
    assert ("Mean class accuracy" in table.caption) == (name == "visda")
    assert "has 24 images, and the official set" in capsys.readouterr().err


def test_published_figures_show_only_beside_the_same_protocol(tmp_path, monkeypatch):
    sized = {short: (name, 24) for short, (name, _) in SUITES["digits"].domains.items()}
    monkeypatch.setitem(SUITES, "digits", dataclasses.replace(SUITES["digits"], domains=sized))
    options = {
        "data": small_tree(SUITES["digits"], tmp_path / "data"),
        "method": "shot",
        "seeds": 1,
    }
    options |= {"task": "S:M", "quiet": True}
    same = sfda_engine.benchmark("digits", out=tmp_path / "same", **options)
    assert scores(same)["shot (published)"] == {"S→M": Score(98.9)}
    other = sfda_engine.benchmark("digits", out=tmp_path / "other", depth="head", **options)
    assert list(scores(other)) == ["shot"]


def test_digits_come_through_torchvision(tmp_path, monkeypatch):
    class Digits:
        def __init__(self, root, download, train):
            self.data, self.targets = toy.stripes(12 if train else 6, seed=0)

    for name in ("MNIST", "USPS"):
        monkeypatch.setattr(f"torchvision.datasets.{name}", Digits)
    (task,) = find_tasks(SUITES["digits"], tmp_path / "new", ["M:U"], Reporter(quiet=True)).tasks
    assert np.load(task.target.test)["labels"].tolist() == [0, 1, 2, 0, 1, 2]


def test_names_stay_text_in_every_format():
    name = r"=a|b_c & 5% \input{x} <i>"
    files = formats.as_files(Table("Caption.", ["x→y"], [Line(name, None, {"x→y": Score(1, 0.5)})]))
    assert r"| =a\|b\_c \& 5% \\input{x} \<i\> | 1.0 ± 0.5 |" in files["md"]
    assert f"\n'{name},,1.00,0.50," in files["csv"]
    assert (
        r"b\_c \& 5\% \textbackslash{}input\{x\} \textless{}i\textgreater{} & 1.0 $\pm$ 0.5"
        in files["tex"]
    )

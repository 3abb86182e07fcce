"""A row is what it claims to be, and stays so as the table grows."""

import csv
import json
import shutil
import tomllib

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import sfda_engine
from helpers import cli, history, image_tree, plugin_file, scores
from sfda_engine import InputError, Result
from sfda_engine.benchmarking import grid
from sfda_engine.benchmarking.study import RowSpec
from sfda_engine.benchmarking.table import paired_test

ONE = {"seeds": 1, "task": "day:dusk"}
COLLAPSING = """
@hookimpl
def losses(self, step):
    return {"one_class": -10 * step.forward().logits.log_softmax(dim=1)[:, 0].mean()}
"""


def cells(tmp_path, pattern="*"):
    return sorted(tmp_path.glob(f"out/cells/*/{pattern}/seed-*"))


def test_a_collapse_is_shown_as_it_is_and_marked_in_every_format(fill, tmp_path):
    method = f"ruin: {plugin_file(tmp_path, COLLAPSING)} adapt.epochs=20"
    found = scores(fill(method=["source-only", method], set={"source.epochs": 20}, **ONE))
    ruin, source = (found[name]["day→dusk"] for name in ("ruin", "source-only"))
    assert (ruin.mean, ruin.stopped) == (pytest.approx(100 / 3), 1)
    assert (source.mean > 50, source.stopped) == (True, 0)
    assert "| ruin | 33.3† |" in (tmp_path / "out/table.md").read_text()
    assert r"ruin & 33.3$^\dagger$" in (tmp_path / "out/table.tex").read_text()
    with (tmp_path / "out/table.csv").open() as file:
        assert [row["day→dusk stopped"] for row in csv.DictReader(file)] == ["0", "1"]


def test_the_guard_acts_only_where_it_is_part_of_the_method(fill, tmp_path):
    fill(method=["auto", "shot", "tent guard=on"], **ONE)
    configs = [tomllib.loads((each / "config.toml").read_text()) for each in cells(tmp_path)]
    assert [config["guard"] for config in configs] == ["on", "off", "on"]


def test_ape_and_dwl_train_their_own_heads(fill, tmp_path):
    brief = {"source.epochs": 1, "adapt.steps_per_epoch": 1, "ape.temperature": [0.05, 1]}
    table = fill(method=["ape", "dwl"], shots=2, set=brief, epochs=1, **ONE)
    assert not table.failures
    first, second = (history(each)[0]["losses"] for each in cells(tmp_path, "ape-*"))
    assert first != second
    assert history(*cells(tmp_path, "dwl-*"))[0]["stage"] == "source"
    assert not (tmp_path / "out/sources").exists()
    assert "With 2 target labels a class" in (tmp_path / "out/table.md").read_text()


def test_a_temperature_that_a_checkpoint_would_ignore_is_refused(run, stripes):
    with pytest.raises(InputError, match="keeps its own"):
        run(plugin="ape", source=stripes / "source.npz", shots=1, set={"ape.temperature": 1})


def test_changed_images_rerun_just_the_cells_that_rest_on_them(fill, tmp_path):
    image_tree(tmp_path / "data/night", 48, seed=2, shifted=True)
    options = {"method": "source-only", "seeds": 1, "task": ["day:dusk", "day:night"]}
    fill(**options)
    times = [(each / "summary.json").stat().st_mtime_ns for each in cells(tmp_path)]
    next((tmp_path / "data/night/down").iterdir()).unlink()
    fill(**options)
    assert [Result.load(each).images for each in cells(tmp_path)] == [48, 47]
    assert (cells(tmp_path)[0] / "summary.json").stat().st_mtime_ns == times[0]
    image_tree(tmp_path / "data/day", 48, seed=9)
    assert scores(fill(**options)) == scores(fill("fresh", **options))
    assert (cells(tmp_path)[0] / "summary.json").stat().st_mtime_ns > times[0]


def test_a_rerun_adds_to_the_table_and_runs_only_what_it_names(fill, tmp_path):
    first = scores(fill(method="shot", **ONE))
    both = scores(fill(method="tent", task="dusk:day"))
    assert both["shot"] == {"day→dusk": first["shot"]["day→dusk"]}
    assert list(both["tent"]) == ["dusk→day"]
    assert "(n=1)" in (tmp_path / "out/table.md").read_text()
    other = fill(method="shot", set={"source.epochs": 2, "shot.entropy_weight": 2}, **ONE)
    assert {"shot", "tent", "shot shot.entropy_weight=2"} < scores(other).keys()


def test_a_stale_row_that_is_not_rerun_shows_no_figure(fill, tmp_path):
    fill(method="shot", **ONE)
    image_tree(tmp_path / "data/dusk", 48, seed=9)
    assert scores(fill(method="tent", **ONE))["shot"] == {}


def test_a_file_and_flags_give_the_same_named_rows(fill, tmp_path):
    rows = ["plain: shot", "τ = 0.5: dipe dipe.fixed_share=0.5 depth=head"]
    expected = scores(fill(method=rows, **ONE))
    assert list(expected) == ["plain", "τ = 0.5"]
    (tmp_path / "table.toml").write_text(
        """data = "data"\nout = "filed"\ntask = "day:dusk"\nseeds = 3\nepochs = 2
        backbone = "lenet-bn"\nimage-size = 16
        [source]\nepochs = 2
        [[row]]\nname = "plain"\nmethod = "shot"
        [[row]]\nname = "τ = 0.5"\nmethod = "dipe"\ndepth = "head"\ndipe.fixed_share = 0.5"""
    )
    done = cli("benchmark", "--config", tmp_path / "table.toml", "--seeds", 1)
    assert done.returncode == 0, done.stderr
    again = sfda_engine.benchmark(config=tmp_path / "table.toml", seeds=1, quiet=True)
    assert scores(again) == expected
    (cell,) = tmp_path.glob("filed/cells/*/dipe-*/seed-0")
    assert {line["invariant_share"] for line in history(cell)} == {0.5}


@given(st.text().filter(str.strip))
def test_any_name_is_kept_as_typed(name):
    spec = RowSpec.of(f"{name}: shot dipe:update a.b=1 depth=head")
    assert spec == RowSpec(
        name=name.strip(), method="shot dipe:update", set={"a.b": "1"}, options={"depth": "head"}
    )


def test_per_class_columns_and_a_paired_test(fill, tmp_path):
    table = fill(per_class=True, against="source-only")
    source, shot = table.lines
    by_class = [shot.scores[name].mean for name in ("across", "down", "slant")]
    assert sum(by_class) / 3 == pytest.approx(shot.scores["mean"].mean)
    after, before = (
        [Result.load(each).accuracy_after for each in cells(tmp_path, f"{name}-*")]
        for name in ("shot", "source-only")
    )
    assert shot.p_value == pytest.approx(stats.ttest_rel(after, before).pvalue)
    assert shot.difference == pytest.approx(shot.scores["mean"].mean - source.scores["mean"].mean)
    assert source.p_value is None
    assert (paired_test([0, 0]), paired_test([2, 2]), paired_test([1])) == (1, 0, None)


def test_a_given_checkpoint_is_the_source_model(fill, tmp_path):
    model = tmp_path / "mine"
    sfda_engine.train_source(
        tmp_path / "data/day", backbone="lenet", epochs=2, out=model, quiet=True
    )
    options = {"checkpoint": model, "backbone": None, "image_size": None, "set": None, **ONE}
    found = scores(fill(**options))["source-only"]["mean"].mean
    assert found == sfda_engine.evaluate(model, tmp_path / "data/dusk", quiet=True).accuracy
    assert not (tmp_path / "out/sources").exists()
    with pytest.raises(InputError, match="head of its own"):
        fill(**options, method="dwl")
    with pytest.raises(InputError, match="no --checkpoint is given for dusk"):
        fill("other", **options | {"checkpoint": f"day={model}", "task": None})


def test_a_label_budget_is_spent_through_suggest_and_stands_apart(fill, tmp_path):
    table = fill(method=["auto", "tent"], labels="12.5%", epochs=None, **ONE)
    words = "12.5% of the target's images labelled"
    assert [(line.title, line.labels) for line in table.lines] == [
        *(("auto", None), ("tent", None), ("auto", words)),
        ("auto (counting the labelled images)", words),
    ]
    (answers,) = tmp_path.glob("out/labels/*/labels.csv")
    rows = list(csv.DictReader(answers.read_text().splitlines()))
    assert [row["label"] for row in rows] == [row["path"].split("/")[-2] for row in rows]
    (result,) = (x for x in map(Result.load, cells(tmp_path)) if x.labeled_images)
    assert (len(rows), result.labeled_images, result.change["images"]) == (6, 6, 42)
    assert table.lines[2].scores["mean"].mean == result.accuracy_after


def test_a_folder_of_the_first_format_keeps_its_sound_cells(fill, tmp_path, monkeypatch):
    expected = scores(fill(**ONE))
    record = tmp_path / "out/benchmark.json"
    options = json.loads(record.read_text())["options"]
    record.write_text(json.dumps({"format_version": 1, "options": options}))
    shutil.rmtree(tmp_path / "out/.locks")
    for state in tmp_path.glob("out/**/.state"):
        state.unlink()
    with monkeypatch.context() as patch:
        patch.setattr(grid, "execute", None)
        assert scores(fill(**ONE)) == expected
    image_tree(tmp_path / "data/dusk", 24, seed=9)
    assert scores(fill(**ONE)) == scores(fill("fresh", **ONE))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": ["a: shot", "a: tent"]}, "two rows are called a"),
        ({"method": "a: shot dept=head"}, "Did you mean 'depth'"),
        ({"method": "a: shot dipe.neighbours=1"}, "unknown setting"),
        ({"method": "a: depth=head"}, "must name a plugin"),
        ({"against": "shoot"}, "Did you mean 'shot'"),
        ({"labels": "many"}, "a share such as 5%"),
        ({"method": "tent", "labels": 5}, "no method here would use --labels"),
        ({"preset": "spm"}, "unknown preset"),
        ({"protocol": "partial"}, "--shared-classes"),
        ({"protocol": "open", "shared_classes": 3}, "fewer than the data's 3"),
        ({"protocol": "open", "shared_classes": 2, "method": "dipe"}, "a known class"),
        ({"protocol": "multi-source"}, "no three domains"),
        ({"protocol": "online", "epochs": None}, "shot cannot run online"),
        ({"order": "listed"}, "--protocol online"),
    ],
)
def test_a_slip_costs_no_training(fill, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        fill(**options)
    assert not (tmp_path / "out").exists()

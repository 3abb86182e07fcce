import csv
import tomllib
from collections import Counter

import numpy as np
import pytest

import sfda_engine
from helpers import NAMES, image_tree, plugin_file, scores
from sfda_engine import InputError, Result
from sfda_engine.benchmarking import stresses
from sfda_engine.testing import toy

ONE = {"seeds": 1, "task": "day:dusk"}


def only_cell(tmp_path, pattern="*/*"):
    (cell,) = tmp_path.glob(f"out/cells/{pattern}/seed-0")
    return cell


def test_a_partial_sets_target_lacks_the_later_classes(fill, tmp_path):
    table = fill(protocol="partial", shared_classes=2, method="shot", per_class=True, **ONE)
    assert list(table.lines[0].scores) == ["day→dusk", "mean", "across", "down"]
    assert Result.load(only_cell(tmp_path)).images == 32
    assert sfda_engine.load_model(tmp_path / "out/sources/day/seed-0").classes == NAMES


def test_an_open_sets_source_lacks_them_and_they_score_as_one(fill, tmp_path):
    (line,) = fill(protocol="open", shared_classes=2, method="shot", per_class=True, **ONE).lines
    assert sfda_engine.load_model(tmp_path / "out/sources/day/seed-0").classes == NAMES[:2]
    by_class = [line.scores[name].mean for name in ("across", "down", "unknown")]
    assert line.scores["mean"].mean == pytest.approx(sum(by_class) / 3)


def test_multi_source_adapts_from_every_other_domain(fill, tmp_path):
    image_tree(tmp_path / "data/night", 48, seed=2, shifted=True)
    table = fill(protocol="multi-source", method="shot", seeds=1)
    assert table.columns == ["dusk+night→day", "day+night→dusk", "day+dusk→night", "mean"]
    config = tomllib.loads((only_cell(tmp_path, "*-to-day/*") / "config.toml").read_text())
    assert (len(config["checkpoint"]), table.failures) == (2, [])


def test_the_online_table_holds_the_labels_that_images_got_as_they_came(fill, tmp_path):
    methods = ["source-only", "bn-stats", "tent adapt.batch_size=16"]
    table = fill(protocol="online", method=methods, epochs=None, **ONE)
    assert (table.failures, "online, in shuffled order" in table.caption) == ([], True)
    source, tent = (Result.load(only_cell(tmp_path, f"*/{x}-*")) for x in ("source-only", "tent"))
    assert table.lines[0].scores["mean"].mean == source.accuracy_before
    assert table.lines[2].scores["mean"].mean == tent.online_accuracy


WATCHING = """
@hookimpl
def stages(self, setup):
    return [setup.adapt_stage(batch_size=31, trains=("classifier",))]

@hookimpl
def update_rule(self, parameters):
    next(each for each in parameters if each.name.endswith("bias")).value[0] = 1e4

@hookimpl
def losses(self, step):
    with open(SEEN, "a") as file:
        print(len(step.batch().rows), file=file)
    return {"one_class": -step.forward().logits.log_softmax(dim=1)[:, 0].mean()}
"""


def test_online_each_batch_is_predicted_before_it_is_learnt_from(run, tmp_path):
    """The first update makes every later label 0, so only the first batch gets the source's."""
    images, labels = toy.stripes(96, seed=3)
    order = np.argsort(-labels, kind="stable")
    target = toy.save(tmp_path / "sorted.npz", images[order], labels[order])
    plugin = plugin_file(tmp_path, WATCHING.replace("SEEN", repr(str(tmp_path / "seen"))))
    result = run(plugin=plugin, target=target, online="listed", epochs=None, guard="off")
    assert (tmp_path / "seen").read_text().split() == ["31", "31", "34"]
    assert result.accuracy_before == 100
    assert result.online_accuracy == pytest.approx(100 * (31 + 32) / 96)
    assert result.accuracy_after == pytest.approx(100 / 3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"plugin": "aad"}, "sees the whole target"),
        ({"plugin": "auto"}, "cannot run online"),
        ({"plugin": "tent", "epochs": 2}, "one pass"),
        ({"plugin": "tent", "budget": "1m"}, "--budget"),
    ],
)
def test_what_could_look_ahead_is_refused_online(run, options, message):
    with pytest.raises(InputError, match=message):
        run(**{"online": "shuffled", "epochs": None} | options)


def test_the_robustness_table_counts_the_cases_that_a_method_harms(fill, tmp_path):
    image_tree(tmp_path / "data/day", 240)
    ruin = plugin_file(tmp_path, WATCHING.replace("SEEN", repr(str(tmp_path / "seen"))))
    tasks = ["day:dusk:even", "day:same:junk", "day:noise:bursts", "day:haze:tail"]
    options = {"suite": "robustness", "seeds": 1, "set": {"source.epochs": 15}, "task": tasks}
    table = fill(method=["source-only", f"ruin: {ruin}"], **options)
    assert not table.failures
    found = {name: {k: s.mean for k, s in each.items()} for name, each in scores(table).items()}
    assert set(found["source-only"].values()) == {0}
    gains = [scores(table.cases)["ruin"][case].mean for case in table.cases.columns[:-1]]
    assert found["ruin"]["mean gain"] == pytest.approx(np.mean(gains))
    assert found["ruin"]["worst"] == min(gains) < -50
    assert found["ruin"]["harmed"] == sum(gain < -3 for gain in gains) >= 2
    assert "day→noise bursts" in (tmp_path / "out/cases.csv").read_text()

    def listed(pattern):
        (path,) = tmp_path.glob(f"out/sets/{pattern}/images.csv")
        return list(csv.DictReader(path.read_text().splitlines()))

    assert Counter(row["label"] for row in listed("day-same-*-junk"))[""] == 8
    pool, test = ({row["path"] for row in listed(f"dusk-*-{x}")} for x in ("pool", "test"))
    assert (len(pool | test), pool & test) == (48, set())
    result = Result.load(only_cell(tmp_path, "*same_junk/source-only-*"))
    assert (result.scored_on, result.change["images"]) == ("eval", 120 - 67)


@pytest.mark.parametrize(
    ("mix", "most", "classes"),
    [
        ("even", 1000, 10),
        ("tail", 500, 10),
        ("few", 300, 3),
        ("dominant", 300, 10),
        ("small", 100, 10),
    ],
)
def test_a_mix_thins_the_classes_as_its_name_says(mix, most, classes):
    labels = np.arange(1000) % 10
    kept = labels[stresses.kept_in_mix(labels, 10, mix, np.random.default_rng(0))]
    assert (most / 2 < len(kept) <= most, len(set(kept))) == (True, classes)

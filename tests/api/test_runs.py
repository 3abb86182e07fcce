import csv
import shutil
import tomllib

import numpy as np
import pytest
import timm
import torch
from PIL import Image

import sfda_engine
from helpers import NAMES, changed, history, image_tree, summary, weights
from sfda_engine import InputError
from sfda_engine.testing import toy


@pytest.fixture
def photos(tmp_path):
    return image_tree(tmp_path / "photos", 48, seed=1, shifted=True)


def rows(result):
    with (result.folder / "predictions.csv").open() as file:
        return list(csv.DictReader(file))


def test_what_a_run_leaves(run, photos):
    result = run(target=photos, classes=NAMES, report=True)
    assert sorted(path.name for path in result.folder.iterdir()) == [
        *("config.toml", "metrics.jsonl", "model.safetensors"),
        *("predictions.csv", "report.html", "summary.json"),
    ]
    right = [row["label"] == row["path"].partition("/")[0] for row in rows(result)]
    saved = summary(result.folder)
    assert saved["accuracy_after"] == pytest.approx(100 * sum(right) / 48)
    assert saved["seconds"]["adapt"] > 0
    assert list(rows(result)[0]) == ["path", "label", "confidence"]


def test_the_seed_and_only_the_seed_decides_the_weights(run):
    assert not changed(weights(run(seed=3)), weights(run(seed=3)))
    assert changed(weights(run(seed=3)), weights(run(seed=4)))


@pytest.mark.parametrize("plugin", ["auto", "dipe"])
def test_class_folders_do_not_steer_training_even_through_their_order(
    run, photos, tmp_path, plugin
):
    for number, path in enumerate(sorted(photos.glob("*/*"), key=lambda path: path.name[::-1])):
        for folder in (tmp_path / "flat", tmp_path / "shuffled" / NAMES[number % 2]):
            folder.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, folder / f"{number}.png")
    true, flat, shuffled = (
        run(plugin=plugin, target=tmp_path / name, classes=NAMES)
        for name in ("photos", "flat", "shuffled")
    )
    assert not changed(weights(true), weights(flat))
    assert not changed(weights(true), weights(shuffled))
    assert (flat.accuracy_before, flat.accuracy_after) == (None, None)
    assert shuffled.accuracy_after < true.accuracy_after


def test_source_free_plugins_run_with_the_source_deleted(run, photos, tmp_path):
    source = image_tree(tmp_path / "source", 96)
    model = sfda_engine.train_source(
        source, backbone="dtn", epochs=3, out=tmp_path / "m", quiet=True
    )
    shutil.rmtree(source)
    for plugin in ("shot", "shot-im", "dipe"):
        assert history(run(plugin=plugin, checkpoint=model.folder, target=photos))


@pytest.mark.parametrize("plugin", ["auto", "shot++"])
def test_the_saved_config_repeats_the_run(run, tmp_path, plugin):
    first = run(plugin=plugin, seed=5)
    again = sfda_engine.adapt(
        config=first.folder / "config.toml", out=tmp_path / "again", quiet=True
    )
    assert not changed(weights(first), weights(again))


def test_flags_beat_the_config_which_beats_the_preset(run, tmp_path):
    text = (
        "\ufeffpreset = 'digits'\r\nbatch-size = 24\r\n[adapt]\r\nepochs = 9\r\nmomentum = 0.5\r\n"
    )
    (tmp_path / "c.toml").write_bytes(text.encode())
    result = run(config=tmp_path / "c.toml", epochs=1)
    saved = tomllib.loads((result.folder / "config.toml").read_text())
    assert [saved["adapt"][key] for key in ("epochs", "momentum", "batch_size")] == [1, 0.5, 24]
    assert (saved["shot"]["pseudo_label_weight"], saved["class_prior"]) == (0.1, "uniform")


@pytest.mark.parametrize("depth", ["head", "all"])
def test_unreadable_images_are_named_and_the_rest_stay_aligned(run, photos, depth):
    clean = run(target=photos, classes=NAMES, depth=depth)
    (photos / "across/000a.png").write_bytes((photos / "across/000.png").read_bytes()[:90])
    (photos / "down/empty.jpg").touch()
    for _ in ("decoded", "cached"):
        result = run(target=photos, classes=NAMES, depth=depth)
        assert [entry["path"] for entry in result.skipped] == ["across/000a.png", "down/empty.jpg"]
        assert (result.skipped_count, rows(result)) == (2, rows(clean))


def test_an_eval_set_gives_a_paired_estimate_and_changes_no_weight(run, tmp_path):
    labelled = toy.save(tmp_path / "eval.npz", *toy.stripes(30, seed=9, shifted=True))
    result = run(eval=labelled)
    change = result.change
    assert (result.scored_on, change["images"]) == ("eval", 30)
    assert change["points"] == pytest.approx(result.accuracy_after - result.accuracy_before)
    assert change["low"] < change["points"] < change["high"]
    assert not changed(weights(result), weights(run()))


@pytest.mark.parametrize("count", [1, 2])
def test_a_tiny_target_is_refused_with_the_reason(run, tmp_path, count):
    with pytest.raises(InputError, match=f"needs 8 or more.*has {count}"):
        run(target=toy.save(tmp_path / "t.npz", *toy.stripes(count, seed=0)))


@pytest.mark.parametrize("plugin", ["auto", "dipe", "aad"])
@pytest.mark.parametrize("classes", [2, 1000])
def test_65_images_and_few_or_many_classes(run, tmp_path, plugin, classes):
    torch.manual_seed(0)
    model = timm.create_model("test_resnet", num_classes=classes)
    target = toy.save(tmp_path / "t.npz", toy.stripes(65, seed=0)[0])
    result = run(plugin=plugin, checkpoint=model, target=target, image_size=32, report=True)
    assert len(rows(result)) == 65
    assert all(value.isfinite().all() for value in weights(result).values())


def test_a_dataset_is_a_target(run, stripes):
    arrays = np.load(stripes / "target.npz")
    pairs = zip(map(Image.fromarray, arrays["images"]), arrays["labels"], strict=True)
    result, from_file = run(target=list(pairs)), run()
    assert not changed(weights(result), weights(from_file))
    assert result.accuracy_after == from_file.accuracy_after


def test_weights_that_cannot_be_downloaded(run, stripes, monkeypatch):
    def offline(*_, **__):
        raise ConnectionError("no route")

    monkeypatch.setattr(timm, "create_model", offline)
    with pytest.raises(InputError, match=r"weights of resnet50\.tv_in1k: no route"):
        run(checkpoint=None, source=stripes / "source.npz", backbone="resnet50")

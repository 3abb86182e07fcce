import csv
import shlex
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import sfda_engine
from helpers import NAMES, cli, image_tree, summary
from sfda_engine import InputError
from sfda_engine.functional import worth_labelling
from sfda_engine.model.runtime import Runtime
from sfda_engine.testing import toy


@pytest.fixture
def photos(tmp_path):
    return image_tree(tmp_path / "my photos", 60, seed=1, shifted=True, names="012")


@pytest.fixture
def suggest(stripes, photos):
    def suggest(target=photos, **options):
        return sfda_engine.suggest(stripes / "model", target, quiet=True, **options)

    return suggest


def rows_of(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def fill_in(path, label=lambda row: Path(row["path"]).parent.name):
    lines = [f"{row['path']},{label(row)},{row['suggested']}" for row in rows_of(path)]
    path.write_text("\n".join(["path,label,suggested", *lines]))
    return path


def test_the_file_lists_images_with_empty_labels_and_is_a_labelled_target_once_filled(
    suggest, run, photos, tmp_path
):
    found = suggest(count=6, out=tmp_path / "next.csv")
    rows = rows_of(tmp_path / "next.csv")
    assert [list(row.values()) for row in rows] == [
        [path, "", guess] for path, guess in zip(found.paths, found.suggested, strict=True)
    ]
    assert (len(set(found.paths)), found.page) == (6, tmp_path / "next.html")
    assert {Path(path).parent.name for path in found.paths} == set("012")
    # A browser saves it somewhere else.
    (tmp_path / "Downloads").mkdir()
    saved = fill_in(tmp_path / "next.csv").rename(tmp_path / "Downloads/next.csv")
    result = run(plugin="auto", epochs=None, target=photos, labeled_target=saved)
    assert (result.labeled_images, result.change["images"]) == (6, 54)


def test_neither_a_labelled_nor_a_skipped_image_is_asked_about_again(suggest, run, tmp_path):
    first = suggest(count=5, out=tmp_path / "1.csv")
    second = suggest(count=5, labeled_target=tmp_path / "1.csv", out=tmp_path / "2.csv")
    both = [tmp_path / "1.csv", fill_in(tmp_path / "2.csv")]
    third = suggest(count=5, labeled_target=both)
    assert len({*first.paths, *second.paths, *third.paths}) == 15
    assert run(plugin="auto", epochs=None, labeled_target=both).labeled_images == 5


def test_a_second_round_computes_no_feature_again(suggest, tmp_path):
    suggest(out=tmp_path / "1.csv")
    with mock.patch.object(Runtime, "backbone", side_effect=AssertionError):
        assert len(suggest(count=3, labeled_target=fill_in(tmp_path / "1.csv")).paths) == 3


def test_the_folders_labels_steer_nothing(suggest, photos, tmp_path):
    flat = tmp_path / "flat"
    flat.mkdir()
    for path in photos.glob("*/*"):
        (flat / path.name).write_bytes(path.read_bytes())
    by_folder, without = ([Path(x).name for x in suggest(each).paths] for each in (photos, flat))
    assert by_folder == without


def test_it_offers_one_frame_of_a_burst_and_no_blank_one(tmp_path):
    random = np.random.default_rng(0)
    scenes = random.integers(0, 256, (20, 4, 4, 3)).repeat(4, 1).repeat(4, 2)
    frames = (scenes.repeat(6, 0) + random.normal(0, 6, (120, 16, 16, 3))).clip(0, 255)
    blanks = np.full((10, 16, 16, 3), 9) + np.arange(10)[:, None, None, None]
    target = toy.save(tmp_path / "t.npz", np.concatenate([frames, blanks]).astype(np.uint8))
    model = torch.nn.Sequential(
        torch.nn.Flatten(), torch.nn.Linear(768, 64), torch.nn.Linear(64, 3)
    )
    found = sfda_engine.suggest(model, target, count=30, image_size=16, crop=1, quiet=True)
    assert sorted(row // 6 for row in found.rows) == list(range(20))


def test_images_that_have_no_file_get_one_and_still_do_not_score(suggest, run, stripes, tmp_path):
    found = suggest(stripes / "target.npz", count=4, out=tmp_path / "next.csv")
    images, labels = toy.stripes(96, seed=1, shifted=True)
    for path, row in zip(found.paths, found.rows, strict=True):
        assert (np.asarray(Image.open(path)) == images[row]).all()
    truth = dict(zip(found.paths, labels[found.rows], strict=True))
    saved = fill_in(tmp_path / "next.csv", lambda row: truth[row["path"]])
    assert run(plugin="auto", epochs=None, labeled_target=saved).change["images"] == 92


def test_nothing_is_overwritten(suggest, tmp_path):
    suggest(out=tmp_path / "1.csv")
    work = fill_in(tmp_path / "1.csv").read_text()
    with pytest.raises(InputError, match="exists"):
        suggest(out=tmp_path / "1.csv")
    with pytest.raises(InputError, match="one of the inputs"):
        suggest(out=tmp_path / "1.csv", labeled_target=tmp_path / "1.csv", overwrite=True)
    assert (tmp_path / "1.csv").read_text() == work


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"count": 0}, "--count must be from 1"),
        ({"out": "labels.xlsx"}, "must end in .csv"),
        ({"guide": "resnet18"}, "unknown option"),
        ({"backbone": "resnet18"}, "holds its own --backbone"),
    ],
)
def test_a_slip_is_refused(suggest, options, message):
    with pytest.raises(InputError, match=message):
        suggest(**options)


def test_a_typo_in_a_label_is_shown(suggest, tmp_path):
    suggest(count=2, out=tmp_path / "1.csv")
    with pytest.raises(InputError, match="the labels acros"):
        suggest(labeled_target=fill_in(tmp_path / "1.csv", lambda _: "acros"))


def test_each_command_ends_with_the_next_one_as_it_can_be_typed(tmp_path):
    image_tree(tmp_path / "old", 48), image_tree(tmp_path / "new site", 48, 1, shifted=True)
    options = ["--backbone", "lenet-bn", "--image-size", 16, "--set", "source.epochs=5"]
    said = cli(
        "run", "--source", "old", "--target", "new site", *options, "--no-report", cwd=tmp_path
    )
    for name in ("suggest", "run"):
        words = shlex.split(said.stdout.splitlines()[-1].partition("sfda-engine ")[2])
        assert words[0] == name
        if name == "run":
            words += ["--out", "last", "--no-report"]
            fill_in(tmp_path / words[words.index("--labeled-target") + 1])
        said = cli(*words, cwd=tmp_path)
        assert said.returncode == 0, said.stderr
    assert "suggest" not in said.stdout
    assert summary(tmp_path / "last")["labeled_images"] > len(NAMES)


@given(st.integers(1, 40), st.integers(2, 5), st.integers(0, 8), st.integers(1, 50), st.randoms())
def test_the_choice_is_of_distinct_images_not_yet_asked_about(size, classes, asked, count, random):
    torch.manual_seed(random.getrandbits(16))
    features, logits = torch.randn(asked + size, 64), 5 * torch.randn(asked + size, classes)
    answers = torch.randint(-1, classes, (asked,))
    rows, probabilities = worth_labelling(features, logits, answers, count)
    assert len(rows.unique()) == len(rows) <= min(count, size)
    assert (rows >= asked).all()
    assert probabilities.sum(dim=1).allclose(torch.ones(len(rows)))

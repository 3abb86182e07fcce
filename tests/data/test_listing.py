"""Folders, lists, tables and class files as people keep them."""

import unicodedata

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from helpers import close
from sfda_engine import InputError
from sfda_engine.data.classes import classes_of, match_labels, read_classes
from sfda_engine.data.shares import read_shares
from sfda_engine.data.source_predictions import read_source_predictions
from sfda_engine.data.sources import open_images
from sfda_engine.data.tables import as_csv, read_rows

CLASSES = ["dog", "café cat"]
CAT, DOG = "café cat/my 1.JPG", "dog/2.png"


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    return folder


def labels(path, classes=CLASSES, **options):
    found = match_labels(open_images(path, **options), classes)
    return None if found is None else found.tolist()


def test_class_folders_match_by_name_and_clutter_is_ignored(tmp_path):
    touch(tmp_path, CAT, DOG, ".DS_Store", "dog/._2.png", "dog/.ipynb_checkpoints/2.png", "a.txt")
    (tmp_path / "empty class").mkdir()
    assert open_images(tmp_path).names == [CAT, DOG]
    assert labels(tmp_path) == [1, 0]


def test_macos_spells_accents_otherwise(tmp_path):
    assert labels(touch(tmp_path, unicodedata.normalize("NFD", CAT), DOG)) == [1, 0]


def test_an_extra_images_level(tmp_path):
    assert labels(touch(tmp_path, f"images/{CAT}", f"images/{DOG}")) == [1, 0]


def test_links_are_followed_once(tmp_path):
    touch(tmp_path, "store/2.png", f"set/{CAT}")
    (tmp_path / "set/dog").symlink_to(tmp_path / "store")
    (tmp_path / "store/loop").symlink_to(tmp_path / "set")
    assert open_images(tmp_path / "set").names == [CAT, DOG]


def test_numbered_folders_are_names_and_not_positions(tmp_path):
    touch(tmp_path, "1/a.png", "2/a.png", "10/a.png")
    assert classes_of(open_images(tmp_path)) == ["1", "2", "10"]
    assert labels(tmp_path, ["10", "2", "1"]) == [2, 0, 1]


def test_dates_and_cameras_are_not_classes(tmp_path):
    assert labels(touch(tmp_path, "2026-01-05/a.png", "camera 2/b.png")) is None


def test_a_partial_overlap_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"lacks: bird.*--open-set"):
        labels(touch(tmp_path, DOG, "bird/a.png"))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", f"{CAT} 1\n{DOG} 0\n"),
        ("a.txt", f"\ufeff{CAT}\tcafé cat\r\n\r\n{DOG}\tdog\r\n\r\n"),
        ("a.txt", f"{CAT} 1\n{DOG} 0".replace("/", "\\")),
        ("a.csv", f"{CAT},café cat\n{DOG},dog"),
        ("a.csv", f"\ufeffpath;label\r\n{CAT};café cat\r\n;\r\n{DOG};dog\r\n"),
        ("a.csv", f'Site 4\n\nid,Class,file\n7,café cat,"{CAT}"\n8,dog,{DOG}\n'),
        ("a.csv", f",path,label\n0,{CAT},1.0\n1,{DOG},0.0\n"),
        ("a.tsv", f"path\tlabel\n{CAT}\t1\n{DOG}\t0\n"),
    ],
)
def test_lists_and_manifests(tmp_path, name, text):
    (touch(tmp_path, CAT, DOG) / name).write_bytes(text.encode())
    assert open_images(tmp_path / name).files == [tmp_path / CAT, tmp_path / DOG]
    assert labels(tmp_path / name) == [1, 0]


def test_paths_alone_are_unlabelled(tmp_path):
    (touch(tmp_path, CAT, DOG) / "a.txt").write_text(f"{CAT}\n{DOG}\n")
    assert labels(tmp_path / "a.txt") is None


@pytest.mark.parametrize("prefix", ["/home/other/data/", "D:\\photos\\"])
def test_paths_from_another_machine(tmp_path, prefix):
    touch(tmp_path / "here", CAT, DOG)
    (tmp_path / "a.txt").write_text(f"{prefix}{CAT} 1\n{prefix}{DOG} 0\n")
    with pytest.raises(InputError, match="--data-root"):
        open_images(tmp_path / "a.txt")
    found = open_images(tmp_path / "a.txt", tmp_path / "here")
    assert found.files == [tmp_path / "here" / CAT, tmp_path / "here" / DOG]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", f"{DOG},3,4\n".encode(), "could each hold the labels"),
        ("a.txt", f"{DOG} 0\nnotes\n".encode(), "line 2"),
        ("a.txt", f"{DOG} 0".encode("utf-16"), "not UTF-8"),
        ("a.txt", b"", "lists no images"),
        ("a.npz", b"not a zip", "as an npz file"),
    ],
)
def test_what_is_ambiguous_or_broken_is_named(tmp_path, name, content, message):
    (touch(tmp_path, DOG) / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        open_images(tmp_path / name)


@pytest.mark.parametrize(
    "images",
    [np.full((2, 5, 5, 3), 51, np.uint8), np.full((2, 3, 5, 5), 0.2), np.full((2, 5, 5), 51)],
)
def test_arrays_in_any_usual_layout(tmp_path, images):
    np.savez(tmp_path / "a.npz", images=images, labels=[1, 0])
    assert (open_images(tmp_path / "a.npz").get(1) == 51).all()
    assert labels(tmp_path / "a.npz") == [1, 0]


def test_a_dataset_of_pictures_or_tensors():
    assert labels([(Image.new("RGB", (4, 4)), 1), (Image.new("RGB", (4, 4)), 0)]) == [1, 0]
    with pytest.raises(InputError, match="not normalised"):
        open_images([torch.full((3, 8, 8), -1.0)])


def test_a_datasets_class_names_and_unlabelled_rows():
    class Named(list):
        classes = CLASSES[::-1]

    assert labels(Named((Image.new("L", (4, 4)), label) for label in (0, -1))) == [1, -1]


def test_a_dataset_with_random_transforms_is_refused():
    class Noisy(list):
        def __getitem__(self, row):
            return torch.rand(3, 8, 8)

    with pytest.raises(InputError, match="random transforms"):
        open_images(Noisy([0]))


def test_classes_named_by_number_match_by_name_in_an_open_set(tmp_path):
    np.savez(tmp_path / "a.npz", images=np.zeros((3, 5, 5), np.uint8), labels=[1, 2, 3])
    assert match_labels(open_images(tmp_path / "a.npz"), ["1", "2"], True).tolist() == [0, 1, 2]


def test_a_class_file_keeps_its_order(tmp_path):
    (tmp_path / "c.txt").write_bytes("\ufeffdog \r\n\r\ncafé cat\r\n".encode())
    assert read_classes(str(tmp_path / "c.txt")) == CLASSES


@pytest.mark.parametrize(
    "text",
    [
        "dog 3\ncafé cat 1\n",
        "\ufeffclass,share\r\ncafé cat,0.25\r\n\r\ndog,0.75\r\n",
        "share,class,note\n3,dog,counted\n1,café cat,\n",
        "dog;0,75\ncafé cat;0,25\n",
        '"dog","75%"\n"café cat","25%"',
    ],
)
def test_class_shares(tmp_path, text):
    (tmp_path / "s.csv").write_bytes(text.encode())
    close(read_shares(tmp_path / "s.csv", [*CLASSES, "bird"]), [0.75, 0.25, 0])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("dgo 1", "Did you mean 'dog'"),
        ("dog 1\ndog 2", "twice"),
        ("dog,-1", "line 1"),
        ("dog 0", "no class"),
    ],
)
def test_bad_class_shares(tmp_path, text, message):
    (tmp_path / "s.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        read_shares(tmp_path / "s.csv", CLASSES)


def test_source_predictions_from_a_spreadsheet(tmp_path):
    (tmp_path / "p.csv").write_bytes("\ufeffdog;Path;cat\r\n0,9;a\\1.png;0,1\r\n".encode())
    table = read_source_predictions(tmp_path / "p.csv")
    close(table.of(["a/1.png"]), [[0.9, 0.1]])
    with pytest.raises(InputError, match=r"no row for.*2\.png"):
        table.of(["2.png"])


cells = st.text("ab=+-@'\",; 1", min_size=1, max_size=6).map(str.strip).filter(bool)


@given(st.lists(cells, min_size=1, max_size=4))
def test_names_survive_a_csv_file_and_never_start_a_formula(tmp_path_factory, row):
    path = tmp_path_factory.mktemp("csv") / "a.csv"
    path.write_text(as_csv([row]))
    assert read_rows(path, ",") == [(1, row)]
    assert not path.read_text().lstrip('"').startswith(("=", "@"))

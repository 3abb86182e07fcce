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
from sfda_engine.data.bit_depth import surveyed
from sfda_engine.data.class_lists import read_classes
from sfda_engine.data.classes import classes_of, match_labels
from sfda_engine.data.prior_files import read_class_prior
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
    close(read_class_prior(tmp_path / "s.csv", [*CLASSES, "bird"]), [0.75, 0.25, 0])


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
        read_class_prior(tmp_path / "s.csv", CLASSES)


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


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("train.csv", "id,label\n001,dog\n002,café cat\n003,dog", [0, 1, 0]),
        ("train.csv", "patient_id;image_id;class\n7;001;0\n7;002;1\n8;003;0", [0, 1, 0]),
        ("train.txt", "001 dog\n002 café cat\n003 dog", [0, 1, 0]),
        ("train.csv", "file,label\n001.png,Dog\n002.png,\n003.png,NA", [0, -1, -1]),
        ("train.csv", "file,label\n001.png,0.0\n002.png,nan\n003.png,-1", [0, -1, -1]),
        (
            "train.csv",
            "filename, café cat, dog, Unlabeled\n"
            "001.png, 0, 1, 0\n002.png, 1, 0, 0\n003.png, 0, 0, 1",
            [0, 1, -1],
        ),
        (
            "train.csv",
            "image,age,dog,café cat\n001,4,1.0E+00,0.0\n002,9,0.0,1.0\n003,2,0.0,1.0",
            [0, 1, 1],
        ),
        (
            "train.csv",
            "path,is_valid,is_test,class\n001.png,1,0,dog\n002.png,0,1,dog\n003.png,0,1,dog",
            [0, 0, 0],
        ),
        (
            "train.jsonl",
            '{"file_name": "001.png", "label": 1}\n{"file_name": "002.png", "label": null}\n'
            '\n{"file_name": "003.png", "label": 0}',
            [1, -1, 0],
        ),
    ],
)
def test_tables_as_competitions_and_tools_write_them(tmp_path, name, text, expected):
    touch(tmp_path, "train/001.png", "train/002.png", "train/003.png", "test/001.png")
    (tmp_path / name).write_text(text)
    assert open_images(tmp_path / name).files == sorted((tmp_path / "train").iterdir())
    assert labels(tmp_path / name) == expected


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "id,label\n1,dog", "could be any of"),
        ("a.csv", "file,dog,café cat\nx/1.png,1,1\ny/1.png,0,1", "one class, not dog, café cat"),
        ("a.csv", "file,label\nx/1.png,dgo\ny/1.png,café cat", "lacks: dgo. Did you mean 'dog'"),
        ("a.csv", "file,dog,café cat\nx/1.png,1,0\ny/1.png,#REF!,1\nx/1.png,0,1", "line 3.*#REF!"),
        ("a.zip", "", "is an archive"),
        ("a.xlsx", "", "is a spreadsheet"),
    ],
)
def test_the_real_cause_is_named(tmp_path, name, text, message):
    (touch(tmp_path, "x/1.png", "y/1.png") / name).write_text(text)
    with pytest.raises(InputError, match=message):
        labels(tmp_path / name)


def test_a_folders_own_metadata_labels_it(tmp_path):
    (touch(tmp_path, "a.png", "b.png") / "metadata.jsonl").write_text(
        '{"file_name": "b.png", "label": "dog"}'
    )
    assert labels(tmp_path) == [-1, 0]


def test_leading_zeros_do_not_count(tmp_path):
    (touch(tmp_path, "a.png", "b.png") / "a.csv").write_text("a.png,7\nb.png,10")
    assert labels(tmp_path / "a.csv", ["00010", "00007"]) == [1, 0]


@pytest.mark.parametrize("tops", [("train", "val"), ("site a", "site b")])
def test_splits_and_sites_are_not_classes(tmp_path, tops):
    touch(tmp_path, *(f"{top}/{name}" for top in tops for name in (CAT, DOG)))
    assert labels(tmp_path) == [1, 0, 1, 0]
    with pytest.raises(InputError, match=f"such as {tmp_path}/{tops[0]},"):
        classes_of(open_images(tmp_path))


def test_a_train_may_be_a_class(tmp_path):
    assert classes_of(open_images(touch(tmp_path, "train/a.png", "bus/a.png"))) == ["bus", "train"]


def test_nothing_is_dropped_unseen(tmp_path):
    image = Image.new("RGB", (8, 8))
    for name in ("a.pnm", "b.jp2", "c.unheard"):
        image.save(tmp_path / name, "PNG" if "unheard" in name else None)
    image.save(tmp_path / "d.tif", save_all=True, append_images=[image, image])
    (touch(tmp_path, "e.mp4", "notes.txt") / "self").symlink_to("self")
    (tmp_path / "up").symlink_to("..")
    images = surveyed(open_images(tmp_path))
    assert images.names == ["a.pnm", "b.jp2", "c.unheard", "d.tif"]
    assert set(images.passed_over) == {"e.mp4", "self", "up", "d.tif, pages 2 to 3"}


def test_a_row_that_starts_with_a_hash_is_read_or_named(tmp_path):
    text = "# exported today\npath,label\n# 1.png,dog\n# a note\n#2.png,dog\n3.png,dog"
    (touch(tmp_path, "# 1.png", "3.png") / "a.csv").write_text(text)
    images = open_images(tmp_path / "a.csv")
    assert (images.names, list(images.passed_over)) == (["# 1.png", "3.png"], ["#2.png"])


def test_medmnists_splits(tmp_path):
    sizes = {"train": 4, "val": 2, "test": 3}
    arrays = {f"{split}_images": np.zeros((n, 5, 5), np.uint8) for split, n in sizes.items()}
    arrays |= {f"{split}_labels": np.arange(n)[:, None] - 1 for split, n in sizes.items()}
    np.savez(tmp_path / "a.npz", **arrays)
    assert labels(tmp_path / "a.npz") == [-1, 0, 1]
    assert len(open_images(tmp_path / "a.npz", usual_split="train")) == 4
    assert labels(f"{tmp_path}/a.npz:val") == [-1, 0]


@pytest.mark.parametrize(
    ("item", "expected"),
    [
        (lambda image: {"id": 5, "image": image, "label": torch.tensor(1)}, [1]),
        (lambda image: (image, {"label": "dog", "site": 4}), [0]),
        (lambda image: (image, {"site": 4}), None),
        (lambda image: (image, np.arange(4)), None),
    ],
)
def test_a_dataset_of_dicts_or_with_metadata(item, expected):
    assert labels([item(Image.new("L", (4, 4)))]) == expected


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("c.txt", "0 dog\n1 café cat"),
        ("c.txt", "2: café cat\n1: dog"),
        ("c.txt", "café cat\t1\ndog\t0"),
        ("c.csv", "index,name\n1,café cat\n0,dog"),
        ("c.csv", "class\ndog\ncafé cat"),
        ("c.json", '["dog", "café cat"]'),
        ("c.json", '{"café cat": 1, "dog": 0}'),
        ("c.json", '{"id2label": {"1": "café cat", "0": "dog"}, "size": 3}'),
    ],
)
def test_class_lists_with_an_index_or_as_json(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    assert read_classes(str(tmp_path / name)) == CLASSES


@pytest.mark.parametrize(
    "names", [["1 star", "2 stars"], ["grade 0", "grade 1"], ["30 mph", "exit"]]
)
def test_a_number_may_be_part_of_a_name(tmp_path, names):
    (tmp_path / "c.txt").write_text("\n".join(names))
    assert read_classes(str(tmp_path / "c.txt")) == names


@pytest.mark.parametrize(
    ("first", "second", "share"),
    [
        ("1,200", "400", None),
        ("1.200", "400", None),
        ("1 200", "400", 0.75),
        ("1,200", "0,4", 0.75),
        ("3,000", "1,000", 0.75),
        ("1,200,000", "400,000", 0.75),
    ],
)
def test_counts_with_separators(tmp_path, first, second, share):
    (tmp_path / "s.csv").write_text(f'dog,"{first}"\ncafé cat,"{second}"')
    if share:
        close(read_class_prior(tmp_path / "s.csv", CLASSES)[0], share)
    else:
        with pytest.raises(InputError, match="may be 1200 or a fraction"):
            read_class_prior(tmp_path / "s.csv", CLASSES)

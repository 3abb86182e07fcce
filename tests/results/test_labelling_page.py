"""The page that `suggest` writes, opened from disk in a real browser."""

import csv
import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image
from playwright.sync_api import sync_playwright

import sfda_engine
from helpers import NAMES, image_tree
from sfda_engine.data.sources import open_images

OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs chromium on the PATH")
    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program, args=OFFLINE)


@pytest.fixture
def opened(browser, tmp_path):
    """The page for a linear model of these classes, and what it suggests."""
    context, errors = browser.new_context(offline=True), []
    photos = image_tree(tmp_path / "photos #1", 60)

    def opened(classes, count=5, **options):
        model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(768, len(classes)))
        options |= {"classes": classes, "image_size": 16, "count": count, "quiet": True}
        found = sfda_engine.suggest(model, photos, out=tmp_path / "next.csv", **options)
        page = context.new_page()
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(found.page.as_uri())
        return page, found

    yield opened
    context.close()
    assert not errors


def saved(page, folder):
    with page.expect_download() as download:
        page.keyboard.press("Control+s")
    assert download.value.suggested_filename == "next.csv"
    download.value.save_as(path := folder / "saved.csv")
    with path.open(newline="") as file:
        return path, list(csv.DictReader(file))


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def choices(page):
    return page.eval_on_selector_all("#choices button", "x => x.map(b => b.lastChild.textContent)")


def image_shows(page):
    return page.evaluate("image.decode().then(() => image.naturalWidth)") == 16


def test_keys_accept_choose_search_skip_and_undo_and_the_work_survives_a_reload(opened, tmp_path):
    page, found = opened(NAMES, count=6)
    assert (image_shows(page), choices(page)[0]) == (True, found.suggested[0])
    press(page, "Enter")
    second = choices(page)[1]
    press(page, "2", "Enter", "ArrowLeft", "L", "a", "Enter", "Space")
    page.reload()
    assert page.inner_text("#count") == "3 labelled, 1 skipped, 2 left"
    third = choices(page)[2]
    press(page, "x", "Enter", "Escape", "ArrowDown", "ArrowDown", "Enter")
    rows = saved(page, tmp_path)[1]
    assert [row["label"] for row in rows] == [found.suggested[0], second, "slant", "", third, ""]
    assert [row["path"] for row in rows] == found.paths


def test_a_key_that_is_held_down_answers_once(opened):
    page, _ = opened(["good", "bad"])
    for _ in range(3):
        page.keyboard.down("Enter")
    assert page.inner_text("#count") == "1 labelled, 0 skipped, 4 left"


def test_with_345_numbered_classes_digits_search_and_the_exact_name_wins(opened, tmp_path):
    page, found = opened([str(number) for number in range(345)], count=2)
    assert (len(choices(page)), choices(page)[0]) == (345, found.suggested[0])
    press(page, "3", "Enter", "3", "4", "4", "Enter")
    assert page.is_visible("#done")
    assert [row["label"] for row in saved(page, tmp_path)[1]] == ["3", "344"]


def test_names_stay_text_on_the_page_and_in_the_file(opened, tmp_path):
    names = ["</script><b>x</b>", '=SUM(1,"2")', "<!-- é 猫"]
    for path in (tmp_path / "photos #1").glob("*/*"):
        path.rename(path.with_name(f"<i>'a,b\"%20 {path.name}"))
    page, found = opened(names, count=3)
    assert (sorted(choices(page)), image_shows(page)) == (sorted(names), True)
    assert page.inner_text("#name") == Path(found.paths[0]).name
    for name in names:
        page.locator("#choices button").nth(choices(page).index(name)).click()
    path, rows = saved(page, tmp_path)
    assert [row["label"] for row in rows] == [names[0], f"'{names[1]}", names[2]]
    assert open_images(path).labels == names


def test_an_image_that_browsers_cannot_read_is_embedded_and_others_are_linked(opened, tmp_path):
    assert "base64" not in opened(NAMES)[1].page.read_text()
    for path in list((tmp_path / "photos #1").glob("*/*")):
        Image.open(path).save(path.with_suffix(".tif"))
        path.unlink()
    assert image_shows(opened(NAMES, overwrite=True)[0])


def test_thirty_labels_by_keyboard_to_exported_weights(opened, tmp_path):
    page, found = opened(NAMES, count=30)
    for path in found.paths:
        press(page, *Path(path).parent.name[:3], "Enter")
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(768, 3))
    options = {"classes": NAMES, "image_size": 16, "quiet": True, "report": False}
    options |= {"labeled_target": saved(page, tmp_path)[0], "out": tmp_path / "run"}
    result = sfda_engine.adapt(model, tmp_path / "photos #1", **options)
    assert (result.labeled_images, result.accuracy_after) == (30, 100)
    sfda_engine.export(result.folder, format="state-dict", out=tmp_path / "adapted.pt")
    model.load_state_dict(torch.load(tmp_path / "adapted.pt"))

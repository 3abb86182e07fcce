from html.parser import HTMLParser
from urllib.parse import unquote

import pytest
import torch

import sfda_engine
from helpers import NAMES, image_tree
from sfda_engine.results.scores import mean_class_accuracy, paired_change
from sfda_engine.testing import toy

HOSTILE = ["<img src=x onerror=alert(1)>", "=SUM(A1)", "a&b"]


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.text, self.links = "", []
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_names_stay_text_in_the_report_and_in_a_spreadsheet(run, tmp_path):
    result = run(target=image_tree(tmp_path / "t", 48, names=HOSTILE), classes=HOSTILE, report=True)
    page = Page(result.folder / "report.html")
    assert all(name in page.text for name in (*HOSTILE, "Confusion matrix", result.reason))
    assert page.links
    assert all((result.folder / unquote(link)).is_file() for link in page.links)
    assert not any(
        text in (result.folder / "report.html").read_text() for text in ("base64", str(tmp_path))
    )
    assert "\n'=SUM(A1)/001.png,'=SUM(A1)," in (result.folder / "predictions.csv").read_text()


def test_without_labels_nothing_is_called_accuracy(run, tmp_path, capsys):
    result = run(
        target=toy.save(tmp_path / "t.npz", toy.stripes(48, 0)[0]), report=True, quiet=False
    )
    said = "".join(capsys.readouterr()).replace(str(tmp_path), "")
    assert "accuracy" not in (Page(result.folder / "report.html").text + said).lower()


def test_photos_are_embedded_only_on_request(run):
    links = Page(run(report=True, embed_photos=True).folder / "report.html").links
    assert links
    assert all(link.startswith("data:image/jpeg") for link in links)


def test_runs_are_compared_on_one_page(run, tmp_path):
    first = run(out=tmp_path / "<b>one")
    second = run(
        plugin="dipe", epochs=3, target=image_tree(tmp_path / "new site", 48), classes=NAMES
    )
    sfda_engine.report([first.folder, second.folder], out=tmp_path / "page.html")
    text = Page(tmp_path / "page.html").text
    assert all(part in text for part in ("<b>one", f"{second.accuracy_after:.1f}", "adapt.epochs"))
    assert "adapt.batch_size" not in text
    assert "new site" in text
    assert tmp_path.parent.name not in (tmp_path / "page.html").read_text()
    with pytest.raises(sfda_engine.InputError, match="holds no finished run"):
        sfda_engine.report([tmp_path], out=tmp_path / "other.html")


def test_the_mean_over_classes_weighs_each_alike():
    truth = torch.tensor([0, 0, 0, 2, -1])
    assert mean_class_accuracy(torch.tensor([0, 0, 0, 1, 1]), truth) == 50


def test_the_paired_interval_covers_the_true_change_on_few_images():
    generator, truth, covered = torch.Generator().manual_seed(0), torch.zeros(40), 0
    for _ in range(300):
        draw = torch.rand(40, generator=generator)
        change = paired_change((draw > 0.7).float(), ((draw < 0.05) | (draw > 0.85)).float(), truth)
        covered += change["low"] <= 10 <= change["high"]
    assert 0.92 < covered / 300 < 1

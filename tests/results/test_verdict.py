import shutil

import pytest

import sfda_engine
from helpers import NAMES, changed, cli, plugin_file, weights
from sfda_engine import InputError
from sfda_engine.testing import toy

FORGETFUL = """
    @hookimpl
    def finish_stage(self, context):
        context.network.classifier[-1].bias[2] -= 100
"""


@pytest.fixture
def harmful(run, tmp_path):
    """A run that loses the last class."""
    options = {"plugin": ["shot", plugin_file(tmp_path, FORGETFUL)], "classes": NAMES}
    return lambda **more: run(guard="off", **options, **more)


def test_a_loss_that_labels_show_is_called_worse_in_red_and_is_not_exported(harmful, tmp_path):
    result, out = harmful(report=True), tmp_path / "out.onnx"
    assert (result.verdict, result.change["high"] < 0) == ("worse", True)
    page = (result.folder / "report.html").read_text()
    assert 'class="verdict worse"' in page
    assert ".verdict.worse { border-color: #c22f1f" in page
    copy = shutil.copy(result.folder / "model.safetensors", tmp_path)
    for model in (result.folder, copy):
        with pytest.raises(InputError, match=r"worse than.*--force"):
            sfda_engine.export(model, format="onnx", out=out)
    assert not out.exists()
    assert cli("export", result.folder, "--format", "onnx", "--out", out, "--force").returncode == 0
    assert out.exists()


def test_the_labels_choose_no_weights_and_a_vanished_class_is_named_without_them(harmful, tmp_path):
    blind = harmful(target=toy.save(tmp_path / "t.npz", toy.stripes(96, seed=1, shifted=True)[0]))
    assert not changed(weights(blind), weights(harmful()))
    assert blind.verdict == "adapted"
    assert "Nearly vanished from the predictions: slant." in blind.reason


def test_accuracy_at_chance_suggests_the_causes(run, stripes, tmp_path, capsys):
    images, labels = toy.stripes(60, seed=3)
    misnumbered = toy.save(tmp_path / "t.npz", images, (labels + 1) % 3)
    assert "count from 0" in run(eval=misnumbered).reason
    assert "chance" not in run().reason
    sfda_engine.evaluate(stripes / "model", misnumbered)
    assert "class order" in capsys.readouterr().err

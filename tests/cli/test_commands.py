import json
import sys

import pytest

from helpers import NAMES, cli, image_tree, summary
from sfda_engine.cli.main import main


@pytest.fixture
def call(monkeypatch, capsys, tmp_path):
    """The command, in this process: its exit status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("signal.signal", lambda *_: None)

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["sfda-engine", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return call


@pytest.mark.parametrize(
    "arguments", ["--help", "run --help", "list-plugins", "show-plugin shot++"]
)
def test_quick_commands_import_no_torch(arguments):
    done = cli(*arguments.split(), PYTHONPROFILEIMPORTTIME="1")
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert (done.returncode, "typer" in imported) == (0, True)
    assert not imported & {"torch", "numpy", "timm"}


def test_the_demo_says_so_shows_its_plan_first_and_gains(call, tmp_path):
    status, results, progress = call("run", "--plugin", "dipe")
    assert status == 0
    order = [progress.index(text) for text in ("built-in demo", "Estimated time", "source 1/5")]
    assert order == sorted(order)
    assert "\x1b" not in progress
    assert "Verdict: adapted" in results
    (saved,) = map(summary, (tmp_path / "runs").iterdir())
    assert saved["accuracy_after"] > saved["accuracy_before"] + 10


def test_train_adapt_predict_and_evaluate(call, tmp_path):
    image_tree(tmp_path / "old", 96)
    image_tree(tmp_path / "new", 48, seed=1, shifted=True)
    small = ["--backbone", "lenet-bn", "--image-size", 16, "--epochs", 8]
    assert call("train-source", "--source", "old", *small, "--out", "m")[0] == 0
    assert call("run", "--checkpoint", "m", "--target", "new", "--out", "r", "--no-report")[0] == 0
    assert call("predict", "r", "new", "--out", "p.csv")[0] == 0
    assert (tmp_path / "p.csv").read_text() == (tmp_path / "r/predictions.csv").read_text()
    assert call("predict", "r", "new", "--probabilities")[1].startswith(f"path,{','.join(NAMES)}\n")
    scores = json.loads(call("evaluate", "r/model.safetensors", "new", "--json")[1])
    assert scores["accuracy"] == summary(tmp_path / "r")["accuracy_after"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--plugin dpie", "Did you mean 'dipe'"),
        ("--plugin dipe:label", "Did you mean 'labels'"),
        ("--backbone resnet5o", "Did you mean 'resnet50'"),
        ("--preset digit", "Did you mean 'digits'"),
        ("--plugin dipe --set dipe.pasive_share=0.6", "Did you mean 'dipe.passive_share'"),
        ("--plugin dipe --set dipe.passive_share=nan", "dipe.passive_share cannot be 'nan'"),
        ("--plugin dipe --set rotation-warmup.epochs=1", "has no stage 'rotation-warmup'"),
        ("--depth deep", "depth cannot be 'deep'"),
        ("--budget 10", "with its unit"),
        ("--class-prior even", "auto, uniform or a file"),
        ("--device gpu", "cannot use --device gpu"),
        ("--checkpoint MODEL", "Add --target"),
        ("--target photos", "Add --checkpoint"),
        ("--checkpoint MODEL --target nowhere", "no folder or file nowhere"),
        ("--checkpoint MODEL --target empty", "holds no images"),
        ("--checkpoint nowhere.pt --target photos", "no file or folder nowhere.pt"),
        ("--checkpoint MODEL --target photos --classes two.txt", "predicts 3 classes"),
        ("--checkpoint MODEL --target photos --classes other.txt", "lacks: slant"),
        ("--out MODEL", "holds another run"),
        ("--out photos", "not an empty folder"),
        ("--resume photos", "holds no run to resume"),
    ],
)
def test_bad_input_gets_one_message_and_writes_nothing(call, stripes, tmp_path, options, message):
    image_tree(tmp_path / "photos", 9)
    (tmp_path / "empty").mkdir()
    (tmp_path / "two.txt").write_text("a\nb\n")
    (tmp_path / "other.txt").write_text("across\ndown\nround\n")

    def files():
        return {
            path: path.stat().st_mtime_ns for top in (tmp_path, stripes) for path in top.rglob("*")
        }

    before = files()
    status, results, said = call("run", *options.replace("MODEL", str(stripes / "model")).split())
    assert (status, results, said.count("Error: ")) == (2, "", 1)
    assert message in said
    assert files() == before

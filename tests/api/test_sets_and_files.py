"""Several sets in one run, and care of the user's files."""

import shutil
import stat

import pytest
import timm
import torch

import sfda_engine
from helpers import NAMES, flip_a_byte, image_tree
from sfda_engine import InputError
from sfda_engine.api.adaptation import execute
from sfda_engine.api.request import request
from sfda_engine.progress import Reporter
from sfda_engine.results.snapshots import Snapshots


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_targets_are_pooled_and_each_eval_is_scored(run, tmp_path, capsys):
    north, south = (
        image_tree(tmp_path / "all" / n, 24, len(n), True) for n in ("north", "the south")
    )
    new, old = image_tree(tmp_path / "new", 30, 1, True), image_tree(tmp_path / "old", 36, 2)
    result = run(target=[north, south], eval=[new, old], classes=NAMES, quiet=False)
    assert "accuracy on eval 2, old" in capsys.readouterr().out
    together = run(target=tmp_path / "all", classes=NAMES)
    assert (result.folder / "predictions.csv").read_text() == (
        together.folder / "predictions.csv"
    ).read_text()
    for scored, folder in zip(result.evals, (new, old), strict=True):
        assert scored["accuracy_after"] == sfda_engine.evaluate(result.folder, folder).accuracy
    assert (result.change["images"], result.evals[1]["change"]["images"]) == (30, 36)
    again = sfda_engine.adapt(config=result.folder / "config.toml", out=tmp_path / "again")
    assert again.evals == result.evals


def test_images_that_are_trained_on_do_not_score_and_those_with_no_label_do_not_train(
    run, tmp_path
):
    source, scored = image_tree(tmp_path / "source"), image_tree(tmp_path / "eval", 12, seed=5)
    shutil.copytree(source / "down", scored / "down/copies")
    image_tree(tmp_path / "more", 1, seed=9)
    shutil.copy(tmp_path / "more/across/000.png", source / "stray.png")
    given = {"checkpoint": None, "backbone": "lenet", "image_size": 16, "source": source}
    result = run(**given, target=image_tree(tmp_path / "t", seed=3), eval=scored)
    assert result.change["images"] == 12
    again = run(checkpoint=result.folder, source=source, target=tmp_path / "t", eval=scored)
    assert again.change["images"] == 12


def test_no_command_replaces_its_inputs_or_a_runs_files(run, tmp_path):
    torch.save(timm.create_model("test_resnet", num_classes=3).state_dict(), tmp_path / "in.pt")
    folder = run(checkpoint=tmp_path / "in.pt", backbone="test_resnet", image_size=16).folder
    images = image_tree(tmp_path / "t")
    (listed := tmp_path / "list.txt").write_text("t/down/001.png")
    (tmp_path / "link.txt").symlink_to(listed)
    commands = {
        "report": lambda **onto: sfda_engine.report([folder], **onto),
        "predict": lambda **onto: sfda_engine.predict(folder, listed, **onto),
        "export": lambda **onto: sfda_engine.export(
            folder, format="state-dict", force=True, **onto
        ),
    }
    attempts = [
        (name, folder / file) for name in commands for file in ("model.safetensors", "summary.json")
    ]
    attempts += [
        ("predict", path) for path in (listed, tmp_path / "link.txt", images / "down/001.png")
    ]
    before = contents(tmp_path)
    for name, out in [*attempts, ("export", tmp_path / "in.pt")]:
        with pytest.raises(InputError, match="another name"):
            commands[name](out=out, overwrite=True)
    assert contents(tmp_path) == before

    (private := tmp_path / "private").touch(0o600)
    for command in commands.values():
        command(out=private, overwrite=True)
        assert stat.S_IMODE(private.stat().st_mode) == 0o600


def test_a_config_alone_is_no_run_to_resume(run, tmp_path):
    (mine := tmp_path / "mine").mkdir()
    shutil.copy(run().folder / "config.toml", mine)
    (mine / "model.safetensors").write_text("precious")
    with pytest.raises(InputError, match="but no run"):
        sfda_engine.adapt(resume=mine)
    assert (mine / "model.safetensors").read_text() == "precious"


def test_the_refused_one_of_two_runs_writes_nothing(run_defaults, tmp_path):
    run_defaults.pop("quiet")
    first, second = (
        request(run_defaults | {"seed": n}, tmp_path / "out", None, None) for n in (1, 2)
    )
    with first.folder.locked(), pytest.raises(InputError, match="still working"):
        execute(second, Reporter(quiet=True))
    assert not first.folder.config.exists()
    execute(first, Reporter(quiet=True))
    with pytest.raises(InputError, match="holds another run"):
        execute(second, Reporter(quiet=True))
    assert first.folder.read_config()["seed"] == 1


@pytest.mark.parametrize(
    "name", ["summary.json", "config.toml", "metrics.jsonl", "model.safetensors"]
)
@pytest.mark.parametrize("content", [b"{", b"[]", b"\xff\x00", None])
def test_a_damaged_file_in_a_run_gives_a_message(stripes, tmp_path, name, content):
    folder = shutil.copytree(stripes / "model", tmp_path / "run")
    if content is None and name == "model.safetensors":
        flip_a_byte(folder / name, -100)
    else:
        (folder / name).write_bytes(content or (folder / name).read_bytes()[:-3] + b"=")
    with pytest.raises(InputError, match=name):
        sfda_engine.load_model(folder)
        sfda_engine.report([folder], out=tmp_path / "page.html")


def test_damaged_bytes_in_a_snapshot_are_noticed(tmp_path):
    snapshots = Snapshots(tmp_path / "resume.pt", torch.nn.Identity())
    snapshots.save({"weights": torch.zeros(10_000)})
    flip_a_byte(snapshots.path, 20_000)
    with pytest.raises(InputError, match="damaged"):
        snapshots.load(torch.device("cpu"))

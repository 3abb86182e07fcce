"""What the first release stored, made afresh by its own code from git history."""

import os
import subprocess
import sys

import pytest

import sfda_engine
from helpers import ROOT, blocks, history
from sfda_engine.testing import check_plugin

FIRST_RELEASE = "26a6d99"
INTERRUPTED_RUNS = """
import sys
import torch
import sfda_engine
from sfda_engine.training.snapshots import Snapshots

# That release needs torch 2.14 only to ask for bfloat16, which 16 px would not use.
torch.cpu.get_capabilities = dict

def save_and_stop(snapshots, state, save=Snapshots.save):
    save(snapshots, state)
    raise KeyboardInterrupt

model, source, target = "model", f"{sys.argv[1]}/source.npz", f"{sys.argv[1]}/target.npz"
sfda_engine.train_source(source, backbone="lenet-bn", image_size=16, epochs=20, out=model)
sfda_engine.adapt(model, target, plugin="shot", epochs=2, out="finished", quiet=True)
Snapshots.save, Snapshots.due = save_and_stop, True
training = {"source": source, "backbone": "lenet-bn", "image_size": 16, "set": {"source.epochs": 9}}
for name, options in {
    "dipe": {"plugin": "dipe", "checkpoint": model, "epochs": 3},
    "auto": {"checkpoint": model},
    "source": {"plugin": "shot", "epochs": 3, **training},
}.items():
    try:
        sfda_engine.adapt(target=target, out=name, quiet=True, report=False, **options)
    except KeyboardInterrupt:
        pass
"""


@pytest.fixture(scope="module")
def interrupted(tmp_path_factory, stripes):
    folder = tmp_path_factory.mktemp("first-release")
    archive = subprocess.run(["git", "archive", FIRST_RELEASE], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("this copy has no git history")
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=folder, check=True)
    environment = {**os.environ, "PYTHONPATH": f"{folder}{os.pathsep}{folder / 'plugins'}"}
    script = [sys.executable, "-c", INTERRUPTED_RUNS, stripes]
    subprocess.run(script, cwd=folder, env=environment, check=True)
    return folder


@pytest.mark.parametrize("name", ["dipe", "auto", "source"])
def test_its_runs_resume_and_its_configs_repeat(interrupted, stripes, tmp_path, name):
    folder = interrupted / name
    first_epoch = history(folder)
    assert (len(first_epoch), "jolt" in first_epoch[0]) == (1, name != "source")
    resumed = sfda_engine.adapt(resume=folder, quiet=True)
    assert history(resumed)[:1] == first_epoch
    assert sfda_engine.evaluate(folder, stripes / "target.npz").accuracy == resumed.accuracy_after
    again = sfda_engine.adapt(config=folder / "config.toml", out=tmp_path, quiet=True)
    assert resumed.verdict == again.verdict == "adapted"


def test_its_finished_run_predicts_and_reports(interrupted, stripes, tmp_path):
    folder = interrupted / "finished"
    written = (folder / "predictions.csv").read_text()
    assert sfda_engine.predict(folder, stripes / "target.npz").csv() == written
    assert sfda_engine.report([folder], out=tmp_path / "page.html")[0].verdict == "adapted"


def test_its_manuals_plugin_keeps_the_rules(interrupted, tmp_path):
    plugin = tmp_path / "teacher.py"
    plugin.write_text(blocks(interrupted / "docs/writing-a-plugin.md", "python")[0])
    check_plugin(plugin)

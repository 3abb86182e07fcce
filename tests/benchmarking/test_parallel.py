import os
import subprocess
import sys
import time

from helpers import command, scores

FLAGS = ["--backbone", "lenet-bn", "--image-size", 16, "--epochs", 2, "--set", "source.epochs=2"]
FLAGS += ["--method", "source-only", "--method", "shot", "--seeds", 2, "--device", "cpu"]


def arguments(tmp_path, out):
    return ["benchmark", "--data", tmp_path / "data", "--out", tmp_path / out, *FLAGS]


def finished(folder):
    return {path: path.stat().st_mtime_ns for path in folder.glob("cells/*/*/*/summary.json")}


def test_two_processes_fill_the_table_that_one_does(fill):
    assert scores(fill("two", devices=2, device="cpu")) == scores(fill("one", device="cpu"))


def test_under_torchrun_too(fill, tmp_path):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    whole = [*launcher, *command(*arguments(tmp_path, "two"))[1:]]
    done = subprocess.run(whole, capture_output=True, text=True)
    assert (done.returncode, done.stdout.count("Saved as")) == (0, 1), done.stderr
    assert done.stderr.count(", seed 1: ") == 4
    before = finished(tmp_path / "two")
    assert scores(fill("two", device="cpu")) == scores(fill("one", device="cpu"))
    assert finished(tmp_path / "two") == before


def test_killing_one_process_loses_no_finished_cell(fill, tmp_path):
    victim, survivor = (
        subprocess.Popen(
            command(*arguments(tmp_path, "two"), "--quiet"),
            env={**os.environ, "RANK": rank, "WORLD_SIZE": "2"},
        )
        for rank in "01"
    )
    while len(before := finished(tmp_path / "two")) < 2 and victim.poll() is None:
        time.sleep(0.01)
    victim.kill()
    assert (survivor.wait(), victim.wait()) == (0, -9)
    after = finished(tmp_path / "two")
    assert (len(after), before.items() <= after.items()) == (8, True)
    assert scores(fill("two", device="cpu")) == scores(fill("one", device="cpu"))

"""Each plugin's exact resumption is part of its conformance check. These are the ways to stop."""

import errno
import os
import signal
import subprocess
import time

import numpy as np
import pytest

import sfda_engine
from helpers import changed, cli, command, history, plugin_file, weights
from sfda_engine import InputError
from sfda_engine.results import snapshots
from sfda_engine.testing import toy

EPOCHS = 30


def held_in_a_late_epoch(folder):
    """A plugin that waits, once the run has a snapshot, for as long as the file `hold` exists."""
    (folder / "hold").touch()
    body = f"""
        @hookimpl
        def after_epoch(self):
            import os, pathlib, time
            folder = pathlib.Path({str(folder)!r})
            while (folder / "hold").exists() and (folder / "run/resume.pt").exists():
                (folder / f"waiting-{{os.getpid()}}").touch()
                time.sleep(0.02)
            time.sleep(0.02 * (folder / "hold").exists())
    """
    return plugin_file(folder, body)


def start_and_hold(stripes, folder, processes=1):
    options = ["--checkpoint", stripes / "model", "--target", stripes / "target.npz", "--no-report"]
    options += ["--plugin", "dipe", "--plugin", held_in_a_late_epoch(folder), "--epochs", EPOCHS]
    options += ["--device", "cpu", "--devices", processes, "--out", folder / "run"]
    # A shell's background job hands down an ignored SIGINT.
    heeding = {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
    process = subprocess.Popen(
        command("run", *options), stderr=subprocess.PIPE, text=True, **heeding
    )
    while not (waiting := list(folder.glob("waiting-*"))):
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.02)
    return process, int(waiting[-1].name.partition("-")[2])


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_loses_nothing(run, stripes, tmp_path, how):
    process, _ = start_and_hold(stripes, tmp_path)
    with pytest.raises(InputError, match="another process is still working"):
        sfda_engine.adapt(resume=tmp_path / "run", quiet=True)
    process.send_signal(how)
    said = process.communicate()[1]
    assert "Traceback" not in said
    assert ("run --resume" in said) == (how != signal.SIGKILL)
    (tmp_path / "hold").unlink()

    resumed = sfda_engine.adapt(resume=tmp_path / "run", quiet=True)
    assert not changed(weights(resumed), weights(run(plugin="dipe", epochs=EPOCHS)))
    assert [line["epoch"] for line in history(resumed)] == list(range(1, EPOCHS + 1))
    assert not (resumed.folder / "resume.pt").exists()


def test_killing_one_rank_ends_the_run_and_it_resumes(run, stripes, tmp_path):
    process, rank = start_and_hold(stripes, tmp_path, processes=2)
    os.kill(rank, signal.SIGKILL)
    said = process.communicate(timeout=60)[1]
    assert (process.returncode, "run --resume" in said) == (1, True)
    (tmp_path / "hold").unlink()
    assert f"adapt {EPOCHS}/{EPOCHS}" in cli("run", "--resume", tmp_path / "run").stderr
    assert [line["epoch"] for line in history(tmp_path / "run")] == list(range(1, EPOCHS + 1))


@pytest.fixture
def full_disk_at(monkeypatch):
    monkeypatch.setattr(snapshots, "WORK_PER_SAVE", 0)

    def arrange(write):
        writes, sync = iter(range(1000)), os.fsync

        def failing(descriptor):
            if next(writes) == write:
                raise OSError(errno.ENOSPC, "No space left on device")
            sync(descriptor)

        monkeypatch.setattr(os, "fsync", failing)

    return arrange


@pytest.mark.parametrize("write", range(1, 15))
def test_a_full_disk_at_any_write_from_source_training_on(
    run, stripes, tmp_path, full_disk_at, write
):
    options = {"checkpoint": None, "source": stripes / "source.npz", "backbone": "lenet"}
    options |= {"image_size": 16, "set": {"source.epochs": 2}}
    unbroken = run(**options)
    full_disk_at(write)
    with pytest.raises(OSError, match="No space"):
        run(out=tmp_path / "run", **options)
    assert not list((tmp_path / "run").glob("*.partial"))
    resumed = sfda_engine.adapt(resume=tmp_path / "run", quiet=True)
    assert not changed(weights(resumed), weights(unbroken))
    assert (resumed.accuracy_before, resumed.reason) == (unbroken.accuracy_before, unbroken.reason)


def test_other_data_or_options_are_refused(run, tmp_path, full_disk_at):
    images, labels = toy.stripes(48, seed=1)
    target = toy.save(tmp_path / "target.npz", images, labels)
    full_disk_at(4)
    with pytest.raises(OSError, match="No space"):
        run(out=tmp_path / "run", target=target)
    with pytest.raises(InputError, match="keeps its options"):
        sfda_engine.adapt(resume=tmp_path / "run", epochs=7)
    toy.save(target, np.flip(images, axis=2), labels)
    with pytest.raises(InputError, match="target data has changed"):
        sfda_engine.adapt(resume=tmp_path / "run", quiet=True)

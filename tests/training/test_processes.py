import socket
import subprocess
import sys
from pathlib import Path

import pytest
import timm
import torch

import sfda_engine
from helpers import BUILT_IN, changed, weights
from sfda_engine import InputError

TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]


def test_two_ranks_end_identical_and_as_one_process_does_for_every_plugin(bench, tmp_path):
    runs = {name: bench(name).options for name in BUILT_IN}
    # Adam would turn the rounding noise of a gradient near zero into whole steps.
    for name, rate in {"dwl": 0.001, "tent": 0.01}.items():
        runs[name]["set"] |= {"adapt.optimizer": "sgd", "adapt.learning_rate": rate}
    runs["auto"]["set"] |= {"deepen.optimizer": "sgd", "adapt.optimizer": "sgd"}
    # An odd batch splits unevenly.
    runs["odd"] = runs["shot"] | {"set": runs["shot"]["set"] | {"adapt.batch_size": 13}}
    runs["head"] = runs["shot"] | {"depth": "head"}
    runs["prefix"] = runs["shot"] | {"depth": 1}
    torch.manual_seed(0)
    resnet = timm.create_model("test_resnet", num_classes=3, zero_init_last=False)
    runs["resnet"] = runs["shot"] | {"checkpoint": resnet, "image_size": 32, "precision": "float32"}
    # Dropout in the backbone differs from one process's, but must keep the ranks in step.
    runs["dropout"] = runs["dwl"] | {"checkpoint": None, "backbone": "lenet"}
    torch.save(runs, tmp_path / "runs.pt")
    worker = Path(__file__).with_name("ranks_worker.py")
    local = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    subprocess.run(
        [*TORCHRUN, "--nproc-per-node=2", *local, worker, tmp_path], check=True, timeout=300
    )

    first, second = (torch.load(tmp_path / f"rank-{rank}.pt") for rank in (0, 1))
    for name, options in runs.items():
        assert not changed(first[name], second[name]), name
        if name != "dropout":
            alone = weights(sfda_engine.adapt(out=tmp_path / f"{name}-alone", **options))
            torch.testing.assert_close(
                weights(tmp_path / name),
                alone,
                atol=2e-4,
                rtol=1e-3,
                msg=lambda text, name=name: f"{name}: {text}",
            )


def test_two_nodes_make_one_run(run, stripes, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        meeting = ["--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}"]
    options = ["--checkpoint", stripes / "model", "--target", stripes / "target.npz", "--epochs=2"]
    options += ["--plugin=shot", "--device=cpu", "--no-report", "--out=run"]
    folders, nodes = [tmp_path / "first", tmp_path / "second"], []
    for rank, folder in enumerate(folders):
        folder.mkdir()
        launch = [*TORCHRUN, "--nnodes=2", f"--node-rank={rank}", *meeting, "-m", "sfda_engine"]
        nodes.append(subprocess.Popen([*launch, "run", *options], cwd=folder))
    try:
        assert [node.wait(120) for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.terminate()
    assert not list(folders[1].iterdir())
    torch.testing.assert_close(weights(folders[0] / "run"), weights(run()), atol=2e-4, rtol=1e-3)


def test_a_ranks_input_error_reaches_the_caller_from_any_folder(run, tmp_path, monkeypatch):
    (folder := tmp_path / "with a space").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(folder))
    with pytest.raises(InputError, match="predicts 3 classes"):
        run(devices=2, classes=["a", "b"])

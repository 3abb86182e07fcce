import subprocess
import sys
from pathlib import Path

import pytest
import timm
import torch

import sfda_engine
from helpers import changed, weights
from sfda_engine import InputError
from sfda_engine.plugin.discovery import installed

BUILT_IN = [n for n, found in installed().items() if found.distribution.startswith("sfda-engine ")]


def test_two_ranks_end_identical_and_as_one_process_does_for_every_plugin(bench, tmp_path):
    runs = {name: bench(name).options for name in BUILT_IN}
    # An odd batch splits unevenly.
    runs["odd"] = runs["shot"] | {"set": runs["shot"]["set"] | {"adapt.batch_size": 13}}
    runs["head"] = runs["shot"] | {"depth": "head"}
    runs["prefix"] = runs["shot"] | {"depth": 1}
    torch.manual_seed(0)
    resnet = timm.create_model("test_resnet", num_classes=3, zero_init_last=False)
    runs["resnet"] = runs["shot"] | {"checkpoint": resnet, "image_size": 32}
    # Dropout in the backbone differs from one process's, but must keep the ranks in step.
    runs["dropout"] = runs["dwl"] | {"checkpoint": None, "backbone": "lenet"}
    torch.save(runs, tmp_path / "runs.pt")
    worker = Path(__file__).with_name("ranks_worker.py")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    local = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    subprocess.run([*torchrun, *local, worker, tmp_path], check=True, timeout=300)

    first, second = (torch.load(tmp_path / f"rank-{rank}.pt") for rank in (0, 1))
    for name, options in runs.items():
        assert not changed(first[name], second[name]), name
        if name != "dropout":
            alone = weights(sfda_engine.adapt(out=tmp_path / f"{name}-alone", **options))
            # Adam turns the rounding noise of a bias before BatchNorm into whole steps.
            tolerance = 0.03 if name == "dwl" else 2e-4
            torch.testing.assert_close(
                weights(tmp_path / name),
                alone,
                atol=tolerance,
                rtol=1e-3,
                msg=lambda text, name=name: f"{name}: {text}",
            )


def test_a_ranks_input_error_reaches_the_caller(run):
    with pytest.raises(InputError, match="predicts 3 classes"):
        run(devices=2, classes=["a", "b"])

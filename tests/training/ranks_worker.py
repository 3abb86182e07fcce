"""Run by torchrun: every built-in plugin on each rank, keeping that rank's own weights."""

import sys
from pathlib import Path
from unittest import mock

import torch

import sfda_engine
from sfda_engine import ranks
from sfda_engine.training.loop import Trainer

folder, run = Path(sys.argv[1]), Trainer.train
found = {}


def run_and_keep(trainer, snapshot):
    run(trainer, snapshot)
    found[name] = trainer.inputs.network.state_dict()


with (
    ranks.joined("cpu"),
    mock.patch.object(Trainer, "train", run_and_keep),
):
    for name, options in torch.load(folder / "runs.pt", weights_only=False).items():
        sfda_engine.adapt(out=folder / name, **options | {"guard": "off"})
    torch.save(found, folder / f"rank-{ranks.index()}.pt")

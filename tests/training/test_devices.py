import subprocess
import sys
from pathlib import Path

import pytest
import torch

import sfda_engine
from helpers import changed, cli, plugin_file, weights
from sfda_engine import TrainingError
from sfda_engine.data import pixel_store
from sfda_engine.model import devices
from sfda_engine.model.runtime import Runtime


@pytest.mark.skipif(
    torch.__version__ < "2.10", reason="older ones take no device written in Python"
)
def test_runs_keep_a_gpus_rules():
    here = Path(__file__).parent
    command = [sys.executable, "-m", "pytest", "-q", here / "on_mock_gpu.py"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=here)
    assert done.returncode == 0, done.stdout


@pytest.mark.parametrize(("cuda", "mps", "first"), [(1, 1, "cuda"), (0, 1, "mps")])
def test_a_gpu_that_does_not_work_gives_way_to_the_cpu(monkeypatch, cuda, mps, first):
    def broken(name):
        raise RuntimeError("no kernel image is available. More words")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: cuda)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: mps)
    monkeypatch.setattr(devices, "_tried", broken)
    note = f"Using the CPU, since {first} does not work: no kernel image is available."
    assert devices.choose("auto") == (torch.device("cpu"), note)
    with pytest.raises(sfda_engine.InputError, match="cannot use --device cuda"):
        devices.choose("cuda")


def test_eval_batches_shrink_and_a_training_batch_is_explained(run, stripes, monkeypatch):
    expected, backbone = sfda_engine.predict(stripes / "model", stripes / "target.npz"), Runtime.run

    def small(runtime, network, layers, inputs, exact=False):
        if len(inputs) > 20:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB")
        return backbone(runtime, network, layers, inputs, exact)

    monkeypatch.setattr(Runtime, "run", small)
    assert sfda_engine.predict(stripes / "model", stripes / "target.npz").labels == expected.labels
    assert run(batch_size=16, guard="off", quiet=False).verdict == "adapted"
    with pytest.raises(TrainingError, match=r"^out of memory .* Lower --batch-size"):
        run()


def test_a_users_module_sees_the_flags_that_its_owner_set(run, tmp_path):
    reading = "@hookimpl\ndef start_stage(self, context):\n    context.network.backbone"
    reading += ".register_forward_pre_hook(lambda *_: torch.backends.cudnn.allow_tf32 and None)"
    assert run(plugin=["shot", plugin_file(tmp_path, reading)], guard="off").verdict == "adapted"


def test_images_on_disk_are_loaded_ahead_and_train_alike(run, monkeypatch, no_guard):
    options = {"set": {"adapt.augment": "strong"}, "batch_size": 16}
    in_memory = weights(run(**options))
    monkeypatch.setattr(pixel_store, "MEMORY_BYTES", 16 * 16 * 10)
    assert not changed(weights(run(**options)), in_memory)


def test_a_narrow_encoding_stops_no_command(run):
    for arguments in (("show-plugin", "dipe"), ("list-plugins",)):
        assert cli(*arguments, PYTHONIOENCODING="cp1252").returncode == 0
    folder = run().folder
    page = folder.parent / "比較.html"
    assert cli("report", folder, "--out", page, PYTHONIOENCODING="cp1252").returncode == 0

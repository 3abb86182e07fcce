"""On a real GPU. They are skipped without one."""

import pytest
import torch

import sfda_engine
from helpers import BUILT_IN, ROOT, history
from sfda_engine.training.step import Learner

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
PLUGINS = [*BUILT_IN, str(ROOT / "examples/lora.py"), str(ROOT / "examples/sam.py")]


@pytest.fixture
def no_waiting(monkeypatch):
    """Any wait for the device is an error, in all steps but a stage's first."""
    step = Learner.step

    def strict(learner, index, *arguments):
        torch.cuda.set_sync_debug_mode("error" if index else "default")
        try:
            return step(learner, index, *arguments)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(Learner, "step", strict)


@pytest.mark.parametrize("name", PLUGINS)
def test_a_plugin_never_waits_in_a_step(bench, no_waiting, name):
    made = bench(name)
    assert all(value.isfinite().all() for value in made.run(device="cuda").values())


@pytest.mark.parametrize("depth", ["all", 1, "head"])
def test_the_first_losses_are_the_cpus(run, no_guard, depth):
    options = {"depth": depth, "batch_size": 96, "precision": "float32"}
    expected, found = (history(run(device=each, **options))[0] for each in ("cpu", "cuda"))
    assert found["losses"] == pytest.approx(expected["losses"], abs=0.02)


def test_predictions_are_the_saved_models_on_any_device(run, stripes):
    result = run(device="cuda")
    on_cpu = sfda_engine.evaluate(result.folder, stripes / "target.npz", device="cpu")
    assert on_cpu.accuracy == pytest.approx(result.accuracy_after, abs=100 / 96)

"""Every plugin and kind of run on the mock GPU. test_devices.py runs these in a process apart."""

import mock_gpu
import pytest
import timm
import torch

import sfda_engine
from helpers import BUILT_IN, ROOT, history, plugin_file, weights
from sfda_engine.training.step import Learner


@pytest.fixture
def waits(monkeypatch):
    """What the host waited for within steps, apart from each stage's first, which fills caches."""
    noted, run = set(), Learner.step

    def watched(steps, index, *arguments):
        mock_gpu.waits.clear()
        found = run(steps, index, *arguments)
        noted.update(mock_gpu.waits if index else ())
        return found

    monkeypatch.setattr(Learner, "step", watched)
    return noted


def on_both(work):
    """What `work(device)` gives on the CPU, and on the mock."""
    expected = work("cpu")
    with mock_gpu.plugged_in():
        return expected, work("mock")


def assert_alike(first, second):
    torch.testing.assert_close(first, second, atol=2e-5, rtol=1e-4)


def test_the_mock_notices_waits_and_mixed_devices(run, tmp_path, waits):
    def losses(name, term):
        body = (
            f"@hookimpl\ndef losses(self, step):\n    x = step.forward().logits\n    return {term}"
        )
        return plugin_file(tmp_path, body, name)

    with mock_gpu.plugged_in():
        run(
            plugin=losses("waiting", "{'a': x.sum() * x.max().item() * len(x.nonzero())}"),
            device="mock",
        )
        assert len(waits) == 2
        with pytest.raises(sfda_engine.PluginError, match="two devices"):
            run(plugin=losses("mixing", "{'a': (x * torch.ones(3)).sum()}"), device="mock")


@pytest.mark.parametrize("name", [*BUILT_IN, *(f"{ROOT}/examples/{x}.py" for x in ("lora", "sam"))])
def test_a_plugin_trains_as_on_the_cpu_and_never_waits_in_a_step(bench, waits, name):
    made = bench(name, *["self-training"] * (name == "propagation"))
    assert_alike(*on_both(lambda device: made.run(device=device)))
    assert not waits


@pytest.mark.parametrize("name", ["auto", "dipe", "dwl", "nrc", "shot++"])
def test_a_run_resumes(bench, name):
    made = bench(name)
    made.options["device"] = "mock"
    with mock_gpu.plugged_in():
        torch.testing.assert_close(made.run_interrupted(), made.run(), atol=0, rtol=0)


@pytest.mark.parametrize(
    "options",
    [
        {"depth": "head"},
        {"depth": 1},
        {"depth": "head", "plugin": "auto"},
        {"plugin": "auto", "budget": "1h", "report": True, "quiet": False},
        {"open_set": True},
        {"open_set": True, "plugin": "shot++"},
        {"shots": 2, "plugin": "shot++"},
        {"crop": 0.8, "flip": True, "set": {"adapt.augment": "strong"}},
        {"plugin": "dipe", "set": {"dipe.threshold": "per_tensor"}},
        {"plugin": ["shot", "dipe:partition"]},
    ],
    ids=str,
)
def test_an_option_gives_what_it_does_on_the_cpu(run, stripes, waits, no_guard, options):
    scored = {"eval": stripes / "source.npz", **options}
    assert_alike(*on_both(lambda device: weights(run(device=device, **scored))))
    # Open-set SHOT skips a batch of unknown images, so it must look at each.
    assert len(waits) == ("open_set" in options)


@pytest.mark.parametrize("backbone", ["test_resnet", "test_vit"])
def test_a_users_module_comes_back_on_the_cpu(run, waits, no_guard, backbone):
    model = timm.create_model(backbone, num_classes=3)
    options = {"checkpoint": model, "depth": 1, "epochs": 1, "batch_size": 48}
    options["precision"] = "float32"  # As the mock computes.
    assert_alike(*on_both(lambda device: run(device=device, **options).state_dict()))
    assert not waits


def test_several_sources_train_adapt_and_predict(run, stripes, waits):
    options = {"checkpoint": None, "source": 2 * [stripes / "source.npz"], "image_size": 16}
    options |= {"backbone": "lenet-bn", "set": {"source.epochs": 2}}

    def work(device):
        folder = run(device=device, **options).folder
        images = stripes / "target.npz"
        found = sfda_engine.predict(folder, images, probabilities=True, device=device)
        return found.probabilities, sfda_engine.evaluate(folder, images, device=device).accuracy

    assert_alike(*on_both(work))
    assert not waits


def test_predict_leaves_a_callers_model_where_it_was(stripes):
    model = sfda_engine.load_model(stripes / "model")
    with mock_gpu.plugged_in():
        sfda_engine.predict(model, stripes / "target.npz", device="mock")
    assert all(value.is_cpu for value in model.state_dict().values())


def test_another_models_outputs_and_a_prior_reach_the_device(run, stripes, tmp_path):
    outputs, prior = tmp_path / "outputs.csv", tmp_path / "prior.csv"
    sfda_engine.predict(stripes / "model", stripes / "target.npz", probabilities=True, out=outputs)
    prior.write_text("0,2\n1,1\n2,1\n")
    options = {"checkpoint": None, "source_predictions": outputs, "class_prior": prior}
    options |= {"backbone": "lenet-bn", "image_size": 16, "set": {"source.epochs": 2}}
    assert_alike(*on_both(lambda device: history(run(device=device, **options))[-1]["losses"]))

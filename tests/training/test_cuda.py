"""On a real GPU. They are skipped without one."""

import pytest
import timm
import torch

import sfda_engine
from helpers import BUILT_IN, ROOT, history, plugin_file, weights
from sfda_engine.model import graphs, kernels
from sfda_engine.model.runtime import Runtime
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
def test_the_first_losses_are_the_cpus(run, no_guard, monkeypatch, depth):
    # Each device draws other masks.
    monkeypatch.setattr(kernels.Dropout, "forward", lambda _, values: values)
    options = {"depth": depth, "batch_size": 96, "precision": "float32"}
    expected, found = (history(run(device=each, **options))[0] for each in ("cpu", "cuda"))
    assert found["losses"] == pytest.approx(expected["losses"], abs=0.005)


def test_predictions_are_the_saved_models_on_any_device(run, stripes):
    result = run(device="cuda")
    on_cpu = sfda_engine.evaluate(result.folder, stripes / "target.npz", device="cpu")
    assert on_cpu.accuracy == pytest.approx(result.accuracy_after, abs=100 / 96)


@pytest.fixture
def replays(monkeypatch):
    """A list that grows with each replay. Kernels add up in a fixed order meanwhile."""
    seen, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda x: (seen.append(1), replay(x)))
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    return seen


@pytest.fixture
def with_and_without_graphs(run, no_guard, monkeypatch):
    def check(**options):
        options = {"device": "cuda", "batch_size": 16, "precision": "float32"} | options
        graphed = weights(run(**options))
        monkeypatch.setattr(Runtime, "can_replay", lambda *_: False)
        torch.testing.assert_close(graphed, weights(run(**options)), atol=1e-4, rtol=1e-3)

    return check


@pytest.mark.parametrize(
    "options",
    [
        {"plugin": "shot", "precision": "bfloat16"},
        {"plugin": "shot", "shots": 2},
        {"plugin": "dipe"},
        {"plugin": "tent"},
        {"plugin": "adacontrast"},
        {"plugin": PLUGINS[-1]},
    ],
    ids=str,
)
def test_graphs_train_as_eager_passes_do(with_and_without_graphs, replays, options):
    with_and_without_graphs(**options)
    assert replays


@pytest.mark.parametrize("name", ["test_resnet", "test_vit", "test_convnext", "test_efficientnet"])
def test_timms_networks_are_replayed(with_and_without_graphs, replays, tmp_path, name):
    torch.save(timm.create_model(name, num_classes=3).state_dict(), tmp_path / "in.pt")
    size = 160 if name == "test_vit" else 32
    with_and_without_graphs(checkpoint=tmp_path / "in.pt", backbone=name, image_size=size)
    assert replays


def test_a_second_order_loss_is_not_replayed(with_and_without_graphs, replays, tmp_path):
    body = """
    @hookimpl
    def losses(self, step):
        loss = step.forward().logits.logsumexp(dim=1).mean()
        slope, = torch.autograd.grad(loss, step.parameters[0].value, create_graph=True)
        return {"slope": slope.square().sum()}
    """
    with_and_without_graphs(plugin=plugin_file(tmp_path, body))
    assert not replays


def test_a_network_that_waits_for_the_device_runs_eagerly(replays):
    network = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout()).cuda()
    passes = graphs.Graphs(network, lambda x: network(x) * x.max().item(), torch.device("cuda"))
    for _ in range(8):
        passes(torch.rand(2, 4, device="cuda")).sum().backward()
    assert network[0].weight.grad.isfinite().all()
    assert not replays

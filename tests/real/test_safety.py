"""Ordinary models on awkward targets: the default must gain, and no plugin may do much harm."""

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from torch.nn import functional as F

import sfda_engine
from helpers import plugin_file
from sfda_engine.testing import toy

QUIET = {"quiet": True, "report": False}
ENTROPY_ALONE = """
    @hookimpl
    def losses(self, step):
        return {"entropy": torch.special.entr(step.forward().probabilities + 1e-9).sum(1).mean()}
"""


def digits(data, name):
    with np.load(data / f"digits/{name}.npz") as arrays:
        return arrays["images"], arrays["labels"]


@pytest.fixture(scope="module")
def lenet(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("lenet")
    source = toy.save(folder / "mnist.npz", *(x[:4000] for x in digits(data, "mnist_train")))
    options = {"backbone": "lenet", "epochs": 8, "out": folder / "model", **QUIET}
    return sfda_engine.train_source(source, **options).folder


@pytest.mark.parametrize(
    ("plugin", "rate"), [("auto", None), ("tent", None), ("tent", 0.1), ("shot", 1), ("nrc", 1)]
)
def test_three_of_ten_digits_cost_at_most_3_points(data, lenet, tmp_path, plugin, rate):
    images, labels = digits(data, "usps_test")
    rows = np.flatnonzero(np.isin(labels, [3, 5, 8]))[:450]
    target = toy.save(tmp_path / "t.npz", images[rows], labels[rows])
    options = {"plugin": plugin, "learning_rate": rate, "out": tmp_path / "run", **QUIET}
    result = sfda_engine.adapt(lenet, target, **options)
    assert result.accuracy_after >= result.accuracy_before - 3


def test_minimising_entropy_alone_is_stopped_on_the_demo(tmp_path):
    plugin = plugin_file(tmp_path, ENTROPY_ALONE)
    result = sfda_engine.adapt(plugin=plugin, learning_rate=0.1, out=tmp_path / "run", **QUIET)
    assert "Stopped" in result.reason
    assert result.accuracy_after >= result.accuracy_before - 3


def test_eight_copies_of_every_image_gain_as_one_does(data, lenet, tmp_path):
    images, labels = (x[:400] for x in digits(data, "usps_test"))
    gains = []
    for copies in (1, 8):
        target = toy.save(
            tmp_path / f"{copies}.npz", images.repeat(copies, 0), labels.repeat(copies)
        )
        result = sfda_engine.adapt(lenet, target, out=tmp_path / str(copies), **QUIET)
        gains.append(result.accuracy_after - result.accuracy_before)
    assert gains[0] > 5
    assert gains[1] > gains[0] - 2


@pytest.fixture(scope="module")
def fine_tuned(data, pretrained):
    """A ResNet-18, fine-tuned on Caltech photos in plain PyTorch, and 600 that it never saw."""
    files = sorted((data / "caltech10").glob("*/*"))
    order = np.random.default_rng(0).permutation(len(files))
    images = np.stack([Image.open(files[i]).convert("RGB").resize((64, 64)) for i in order])
    labels = np.unique([files[i].parent.name for i in order], return_inverse=True)[1]
    torch.manual_seed(0)
    model = timm.create_model(pretrained("resnet18.tv_in1k"), pretrained=True, num_classes=10)
    optimizer = torch.optim.SGD(model.parameters(), 0.003, momentum=0.9)
    for rows in torch.cat([torch.randperm(500) for _ in range(3)]).split(25):
        optimizer.zero_grad()
        inputs = torch.tensor(images[rows]).permute(0, 3, 1, 2).contiguous() / 127.5 - 1
        F.cross_entropy(model(inputs), torch.tensor(labels[rows])).backward()
        optimizer.step()
    return model, images[500:1100], labels[500:1100]


@pytest.mark.parametrize(
    ("fault", "mix", "gain"),
    [
        ("haze", "even", 15),
        ("haze", "dominant", 5),
        ("haze", "bursts", 5),
        ("none", "dominant", -3),
    ],
)
def test_a_fine_tuned_model_gains_and_keeps_its_rare_classes(
    fine_tuned, tmp_path, fault, mix, gain
):
    model, images, labels = fine_tuned
    images = images // 3 + 130 if fault == "haze" else images
    rows = {
        "even": np.arange(300),
        "dominant": np.flatnonzero((labels < 2) | (np.arange(600) % 8 == 0)),
        "bursts": np.arange(120).repeat(4),
    }[mix]
    frames = images[rows] + np.random.default_rng(0).normal(0, 2, images[rows].shape)
    target = toy.save(tmp_path / "t.npz", frames.clip(0, 255).astype(np.uint8), labels[rows])
    served = {"image_size": 64, "crop": 1, "mean": 0.5, "std": 0.5}
    result = sfda_engine.adapt(model, target, out=tmp_path / "run", **served, **QUIET)
    assert result.accuracy_after >= result.accuracy_before + gain
    assert result.mean_class_accuracy_after >= result.mean_class_accuracy_before - 10
    assert 100 * result.confidence_after == pytest.approx(result.accuracy_after, abs=15)

import argparse
import copy
import pathlib

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
import torchvision
from torch import nn

import sfda_engine
from helpers import close, shaken
from sfda_engine import InputError
from sfda_engine.model.assembly import ModelOptions
from sfda_engine.model.formats import import_network

SMALL = {"image_size": 32}
IMAGES = torch.randn(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def resnet():
    return shaken(timm.create_model("test_resnet", num_classes=3))


def imported(path, backbone="test_resnet"):
    return import_network(str(path), ModelOptions(backbone, SMALL)).network.eval()


@pytest.mark.parametrize(
    ("library", "name"),
    [
        *(("timm", "resnet18"), ("timm", "mobilenetv3_small_100"), ("timm", "convnext_atto")),
        *(("timm", "vit_tiny_patch16_224"), ("torchvision", "resnet18")),
        *(("torchvision", "mobilenet_v3_small"), ("torchvision", "convnext_tiny")),
    ],
)
def test_our_logits_equal_the_originals(tmp_path, library, name):
    build = timm.create_model if library == "timm" else torchvision.models.get_model
    model = shaken(build(name, num_classes=5, **({"img_size": 32} if "vit" in name else {})))
    torch.save(model.state_dict(), tmp_path / "m.pth")
    torch.testing.assert_close(imported(tmp_path / "m.pth", name)(IMAGES), model(IMAGES))


def prefixed(prefix, state):
    return {prefix + key: value for key, value in state.items()}


def zeros(state):
    return {key: torch.zeros_like(value) for key, value in state.items()}


WRAPPINGS = {
    "state_dict": lambda s: {"state_dict": s, "epoch": 3, "best": np.float64(0.9)},
    "model": lambda s: {"model": s, "optimizer": {"state": {}, "param_groups": [{"lr": 0.1}]}},
    "ema": lambda s: {"state_dict": zeros(s), "state_dict_ema": s},
    "averaged": lambda s: {"model_ema": {**prefixed("module.", s), "n_averaged": torch.tensor(4)}},
    "lightning": lambda s: {"state_dict": prefixed("net.", s), "hyper_parameters": {"lr": 0.1}},
    "compiled-parallel": lambda s: prefixed("module._orig_mod.", s),
    "arguments": lambda s: {"model": s, "args": argparse.Namespace(data=pathlib.Path("x"))},
}


@pytest.mark.parametrize("wrapping", WRAPPINGS)
def test_training_checkpoints(tmp_path, resnet, wrapping):
    torch.save(WRAPPINGS[wrapping](resnet.state_dict()), tmp_path / "m.pt")
    close(imported(tmp_path / "m.pt")(IMAGES), resnet(IMAGES).detach())


def test_safetensors(tmp_path, resnet):
    safetensors.torch.save_file(resnet.state_dict(), tmp_path / "m.safetensors")
    close(imported(tmp_path / "m.safetensors")(IMAGES), resnet(IMAGES).detach())


def test_saved_arguments_give_the_backbone_and_preprocessing(tmp_path, resnet):
    arguments = argparse.Namespace(model="test_resnet", img_size=48, mean=[0.1, 0.2, 0.3])
    torch.save({"state_dict": resnet.state_dict(), "args": arguments}, tmp_path / "m.pt")
    preprocessing = import_network(str(tmp_path / "m.pt"), ModelOptions()).preprocessing
    assert (preprocessing.image_size, preprocessing.mean) == (48, (0.1, 0.2, 0.3))


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_shots_three_files_load_and_leave_as_they_came(tmp_path, run, no_guard):
    backbone = torchvision.models.resnet18()
    backbone.fc = nn.Identity()
    neck = nn.ModuleDict({"bottleneck": nn.Linear(512, 16), "bn": nn.BatchNorm1d(16)})
    classifier = nn.ModuleDict({"fc": nn.utils.weight_norm(nn.Linear(16, 3))})
    parts = {"F": shaken(backbone), "B": shaken(neck), "C": shaken(classifier)}
    (tmp_path / "in").mkdir()
    for letter, part in parts.items():
        torch.save(part.state_dict(), tmp_path / f"in/source_{letter}.pt")

    def theirs():
        return classifier.fc(neck.bn(neck.bottleneck(backbone(IMAGES)))).detach()

    close(imported(tmp_path / "in", "resnet18")(IMAGES), theirs())
    result = run(checkpoint=tmp_path / "in", backbone="resnet18", depth="head", **SMALL)
    sfda_engine.export(result.folder, format="state-dict", out=tmp_path / "out")
    for letter, part in parts.items():
        part.load_state_dict(torch.load(tmp_path / f"out/source_{letter}.pt"))
    close(sfda_engine.load_model(result.folder)(IMAGES), theirs(), 1e-4)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return pathlib.Path.touch, (self.path,)


def test_pickled_code_never_runs(tmp_path, resnet):
    torch.save({"model": resnet.state_dict(), "x": Trap(tmp_path / "ran")}, tmp_path / "m.pt")
    with pytest.raises(InputError, match="could run code"):
        imported(tmp_path / "m.pt")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda s: s.pop("bn1.bias"), "lacks bn1.bias"),
        (lambda s: s.update(stray=torch.zeros(1)), "extra tensors stray"),
        (lambda s: s.update({"bn1.bias": torch.zeros(1)}), "other shapes for bn1.bias"),
        (lambda s: s["bn1.bias"].fill_(torch.nan), "non-finite values in bn1.bias"),
        (lambda s: s.pop("fc.weight"), "has the extra tensors fc.bias"),
    ],
)
def test_loading_is_strict(tmp_path, resnet, spoil, message):
    state = copy.deepcopy(resnet.state_dict())
    spoil(state)
    torch.save(state, tmp_path / "m.pt")
    with pytest.raises(InputError, match=message):
        imported(tmp_path / "m.pt")


@pytest.mark.parametrize("last", [nn.Softmax(dim=1), nn.LogSoftmax(dim=1)])
def test_a_module_may_end_in_a_softmax(last):
    module = nn.Sequential(nn.Flatten(), nn.Linear(3 * 32 * 32, 3), last)
    network = import_network(module, ModelOptions(images=SMALL)).network
    close(network(IMAGES), module[:2](IMAGES).detach())


def test_a_module_with_no_plain_last_layer_is_taken_whole_unless_it_gives_probabilities():
    last = nn.utils.parametrizations.weight_norm(nn.Linear(3 * 32 * 32, 3))
    module = nn.Sequential(nn.Flatten(), last)
    close(
        import_network(module, ModelOptions(images=SMALL)).network(IMAGES), module(IMAGES).detach()
    )
    with pytest.raises(InputError, match="Remove its softmax"):
        import_network(module.append(nn.Softmax(dim=1)), ModelOptions(images=SMALL))

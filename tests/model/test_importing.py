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
from helpers import close
from sfda_engine import InputError
from sfda_engine.model.importing import import_network

SMALL = {"image_size": 32}
IMAGES = torch.randn(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))


def shaken(model):
    """Fresh networks have zeros and ones that would hide a tensor that failed to load."""
    torch.manual_seed(0)
    for name, value in model.state_dict().items():
        if value.is_floating_point():
            value += (0.1 if "running_var" in name else 0.01) * torch.rand_like(value)
    return model.eval()


@pytest.fixture(scope="module")
def resnet():
    return shaken(timm.create_model("test_resnet", num_classes=3))


def imported(path, backbone="test_resnet"):
    return import_network(str(path), backbone, SMALL).network.eval()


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
    preprocessing = import_network(str(tmp_path / "m.pt"), None, {}).preprocessing
    assert (preprocessing.image_size, preprocessing.mean) == (48, (0.1, 0.2, 0.3))


def test_a_hub_model_brings_its_names(monkeypatch, resnet):
    model, create = copy.deepcopy(resnet), timm.create_model
    model.pretrained_cfg = {**model.pretrained_cfg, "label_names": ["a", "b", "c"]}
    monkeypatch.setattr(timm, "create_model", lambda n, **k: model if ":" in n else create(n, **k))
    monkeypatch.setattr(timm.models, "load_model_config_from_hf", lambda _: ({}, "", {}))
    found = import_network("hf-hub:someone/model", None, SMALL)
    assert found.classes == ["a", "b", "c"]
    close(found.network.eval()(IMAGES), resnet(IMAGES).detach())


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
        (lambda s: s.pop("fc.weight"), "has no fc.weight"),
    ],
)
def test_loading_is_strict(tmp_path, resnet, spoil, message):
    state = copy.deepcopy(resnet.state_dict())
    spoil(state)
    torch.save(state, tmp_path / "m.pt")
    with pytest.raises(InputError, match=message):
        imported(tmp_path / "m.pt")


def test_a_module_must_end_in_a_linear_layer():
    module = nn.Sequential(nn.Flatten(), nn.Linear(3 * 32 * 32, 3), nn.Softmax(dim=1))
    with pytest.raises(InputError, match="Remove any softmax"):
        import_network(module, None, SMALL)


def test_a_modules_final_weight_must_be_plain():
    last = nn.utils.parametrizations.weight_norm(nn.Linear(3 * 32 * 32, 3))
    with pytest.raises(InputError, match=r"Make it a plain nn\.Linear"):
        import_network(nn.Sequential(nn.Flatten(), last), None, SMALL)

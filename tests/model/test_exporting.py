import copy
import json

import onnxruntime
import pytest
import safetensors.torch
import timm
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import sfda_engine
from helpers import changed, close, weights
from sfda_engine import InputError

IMAGES = torch.randn(3, 3, 32, 32, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("depth", ["head", 1, "all"])
@pytest.mark.parametrize("name", ["test_resnet", "test_convnext"])
def test_a_plain_model_adapts_and_leaves_with_the_keys_that_came(
    run, tmp_path, no_guard, name, depth
):
    model = timm.create_model(name, num_classes=3)
    given = {f"module.{key}": value.clone() for key, value in model.state_dict().items()}
    torch.save({"state_dict": given}, tmp_path / "in.pt")
    result = run(checkpoint=tmp_path / "in.pt", backbone=name, image_size=32, depth=depth)
    # An untrained network's verdict is chance, and may be `worse`.
    sfda_engine.export(result.folder, format="state-dict", out=tmp_path / "out.pt", force=True)

    exported = torch.load(tmp_path / "out.pt")
    assert [(k, v.shape) for k, v in exported.items()] == [(k, v.shape) for k, v in given.items()]
    assert (next(iter(given)) in changed(given, exported)) == (depth == "all")
    assert changed(given, exported)
    nn.DataParallel(model).load_state_dict(exported)
    close(model.cpu().eval()(IMAGES), sfda_engine.load_model(result.folder)(IMAGES).detach(), 1e-4)


class Mine(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution, self.last = nn.Conv2d(3, 4, 5, stride=4), nn.Linear(196, 3, bias=False)

    def forward(self, images):
        return self.last(self.convolution(images).relu().view(len(images), -1))


class Intricate(nn.Module):
    """With the older weight norm, and a checkpointed convolution of one output pixel."""

    def __init__(self):
        super().__init__()
        self.first = nn.utils.weight_norm(nn.Conv2d(3, 4, 8, stride=8))
        self.second, self.last = nn.Conv2d(4, 8, 4), nn.Linear(8, 3)

    def forward(self, images):
        planes = checkpoint(self.second, self.first(images).relu(), use_reentrant=False)
        return self.last(planes.flatten(1))


@pytest.mark.filterwarnings("ignore:.*weight_norm:FutureWarning")
@pytest.mark.parametrize(("kind", "precision"), [(Mine, "auto"), (Intricate, "float32")])
@pytest.mark.parametrize("depth", ["head", 1, "all"])
def test_a_users_module_is_left_alone_and_gets_its_weights_back(
    run, no_guard, depth, kind, precision
):
    module = kind()
    before = copy.deepcopy(module.state_dict())
    result = run(checkpoint=module, image_size=32, depth=depth, precision=precision)
    assert not changed(before, module.state_dict())
    with pytest.raises(InputError, match="module="):
        sfda_engine.load_model(result.folder)
    module.load_state_dict(result.state_dict())
    assert changed(before, module.state_dict())
    close(module(IMAGES), sfda_engine.load_model(result.folder, kind())(IMAGES).detach(), 1e-4)


def test_a_suffix_must_suit_the_format(stripes, tmp_path):
    with pytest.raises(InputError, match=r"onnx is no \.pt file"):
        sfda_engine.export(stripes / "model", format="onnx", out=tmp_path / "m.pt")


def test_onnx_is_one_file_with_a_free_batch(stripes, tmp_path):
    sfda_engine.export(stripes / "model", format="onnx", out=tmp_path / "m.onnx")
    assert [path.name for path in tmp_path.iterdir()] == ["m.onnx"]
    session, model = (
        onnxruntime.InferenceSession(tmp_path / "m.onnx"),
        sfda_engine.load_model(stripes / "model"),
    )
    for count in (1, 7):
        images = torch.randn(count, 1, 16, 16)
        close(model(images), session.run(None, {"images": images.numpy()})[0], 1e-4)
    with pytest.raises(InputError, match="--overwrite"):
        sfda_engine.export(stripes / "model", format="onnx", out=tmp_path / "m.onnx")


def version_1_file(path, version="1"):
    """Spelt out, so that a change to the format fails here."""
    layer = {"kind": "linear", "width": None, "bias": True, "amount": 1.0, "init": "default"}
    head = {"neck": [], "classifier": [layer]}
    architecture = {
        "backbone": "lenet",
        "arguments": {},
        "width": 800,
        "head": head,
        "origin": None,
    }
    images = {"image_size": 28, "channels": 1, "mean": [0.5], "std": [0.5], "crop": 1.0}
    images |= {"resize": "squash", "interpolation": "bilinear", "flip": False}
    metadata = {"architecture": [architecture], "classes": ["a", "b"], "preprocessing": images}
    metadata = {key: json.dumps(value) for key, value in metadata.items()}
    metadata |= {
        "format": "sfda-engine model",
        "format_version": version,
        "unknown_threshold": "null",
    }
    shapes = {
        "backbone.0.0": (20, 1, 5, 5),
        "backbone.1.0": (50, 20, 5, 5),
        "classifier.0": (2, 800),
    }
    tensors = {f"0.{name}.weight": torch.zeros(shape) for name, shape in shapes.items()}
    tensors |= {f"0.{name}.bias": torch.arange(float(shape[0])) for name, shape in shapes.items()}
    safetensors.torch.save_file(tensors, path, metadata)
    return path


def test_a_version_1_model_opens(tmp_path, stripes):
    predictions = sfda_engine.predict(version_1_file(tmp_path / "m"), stripes / "target.npz")
    assert set(predictions.labels) == {"b"}
    close(predictions.confidence[0], 0.731059)


def test_a_newer_or_damaged_model_is_refused(tmp_path, stripes):
    with pytest.raises(InputError, match="newer sfda-engine"):
        sfda_engine.load_model(version_1_file(tmp_path / "m", "99"))
    safetensors.torch.save_file(weights(stripes / "model"), tmp_path / "bare")
    with pytest.raises(InputError, match="not a model that sfda-engine saved"):
        sfda_engine.load_model(tmp_path / "bare")

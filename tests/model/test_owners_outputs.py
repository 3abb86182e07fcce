"""Checkpoints as people save them give their owners' outputs, and come out as they went in."""

import argparse
import json
from collections import OrderedDict

import pytest
import safetensors.torch
import timm
import torch
import torchvision
from PIL import Image
from torch import nn

import sfda_engine
from helpers import NAMES, changed, cli, close, image_tree, responsive, shaken
from sfda_engine import InputError
from sfda_engine.data.decoding import decode
from sfda_engine.data.tables import as_csv
from sfda_engine.model import formats
from sfda_engine.model.assembly import ModelOptions

IMAGES = torch.randn(4, 3, 32, 32, generator=torch.Generator().manual_seed(0))
WIDTH = 96


def imported(tmp_path, content, backbone="test_resnet", images=None, **options):
    torch.save(content, tmp_path / "in.pt")
    chosen = {"image_size": 32} if images is None else images
    return formats.import_network(
        str(tmp_path / "in.pt"), ModelOptions(backbone, chosen, **options)
    )


def resnet(head=None, **arguments):
    model = timm.create_model("test_resnet", **{"num_classes": 3, **arguments})
    model.fc = head or model.fc
    return model


def named(**parts):
    return nn.Sequential(OrderedDict(parts))


def mlp(activation=nn.ReLU, width=WIDTH):
    return nn.Sequential(nn.Linear(width, 8), activation(), nn.Dropout(), nn.Linear(8, 3))


def mobilenet():
    model = torchvision.models.mobilenet_v3_small()
    model.classifier = mlp(width=576)
    return model


HEADS = {
    "dropout": lambda: resnet(nn.Sequential(nn.Dropout(), nn.Linear(WIDTH, 3))),
    "mlp": lambda: resnet(mlp()),
    "norm first": lambda: resnet(
        nn.Sequential(nn.Linear(WIDTH, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 3))
    ),
    "norm last": lambda: resnet(
        nn.Sequential(nn.Linear(WIDTH, 8), nn.ReLU(), nn.LayerNorm(8), nn.Linear(8, 3))
    ),
    "no activation": lambda: resnet(
        nn.Sequential(nn.Linear(WIDTH, 8), nn.Linear(8, 3, bias=False))
    ),
    "log-softmax": lambda: resnet(nn.Sequential(nn.Linear(WIDTH, 3), nn.LogSoftmax(dim=1))),
    "two names": lambda: named(encoder=resnet(num_classes=0), head=nn.Linear(WIDTH, 3)),
    "two names, mlp": lambda: named(backbone=resnet(num_classes=0), classifier=mlp()),
    "numbered children": lambda: named(
        body=nn.Sequential(*list(resnet().children())[:-1]), fc=nn.Linear(WIDTH, 3)
    ),
    "whole classifier": mobilenet,
}


@pytest.mark.parametrize("kind", HEADS)
def test_a_replaced_head_adapts_and_goes_back(run, no_guard, tmp_path, kind):
    model = shaken(HEADS[kind]())
    name = "mobilenet_v3_small" if kind == "whole classifier" else "test_resnet"
    # This format sorts its keys, so the layers' order must come from elsewhere.
    safetensors.torch.save_file(model.state_dict(), path := tmp_path / "in.safetensors")
    network = formats.import_network(str(path), ModelOptions(name, {"image_size": 32})).network
    close(network.eval()(IMAGES).log_softmax(1), model(IMAGES).log_softmax(1).detach())
    result = run(checkpoint=path, backbone=name, image_size=32, depth="head", epochs=1)
    assert changed(model.state_dict(), result.state_dict())
    model.load_state_dict(result.state_dict())
    close(
        sfda_engine.load_model(result.folder)(IMAGES).softmax(1), model(IMAGES).softmax(1).detach()
    )


def test_an_activation_is_shown_and_can_be_set(tmp_path):
    model = shaken(resnet(mlp(nn.GELU)))
    assert "96 → 8 → relu → classes" in imported(tmp_path, model.state_dict()).description
    network = imported(tmp_path, model.state_dict(), head_activation="gelu").network
    close(network.eval()(IMAGES), model(IMAGES).detach())
    with pytest.raises(InputError, match="no hidden layer"):
        imported(tmp_path, resnet().state_dict(), head_activation="gelu")


def test_one_logit_is_two_classes(run, no_guard, tmp_path):
    model = shaken(resnet(num_classes=1))
    network = imported(tmp_path, model.state_dict()).network.eval()
    close(network(IMAGES).softmax(1)[:, 1:], model(IMAGES).sigmoid().detach())
    target = [Image.open(path) for path in image_tree(tmp_path / "t").rglob("*.png")]
    result = run(
        checkpoint=tmp_path / "in.pt", backbone="test_resnet", image_size=32, target=target
    )
    model.load_state_dict(result.state_dict())
    close(
        sfda_engine.load_model(result.folder)(IMAGES).softmax(1)[:, 1:],
        model(IMAGES).sigmoid().detach(),
    )


def prefixed(prefix, model):
    return {f"{prefix}.{key}": value for key, value in model.state_dict().items()}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_lightnings_bystanders_and_the_dtype_come_back(run, no_guard, tmp_path, dtype):
    given = {"criterion.weight": torch.rand(3), **prefixed("model", resnet().to(dtype))}
    given |= {"val_acc.tp": torch.arange(3), "loss_fn.pos_weight": torch.ones(1)}
    torch.save({"state_dict": given}, tmp_path / "in.ckpt")
    first = run(checkpoint=tmp_path / "in.ckpt", backbone="test_resnet", image_size=32, epochs=1)
    exported = run(checkpoint=first.folder, epochs=1).state_dict()
    assert [(k, v.dtype) for k, v in exported.items()] == [(k, v.dtype) for k, v in given.items()]
    assert all(key.startswith("model.") for key in changed(given, exported))


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        (lambda: {"mean": torch.rand(3)}, "extra tensors mean, which may change its outputs"),
        (lambda: prefixed("teacher", resnet()), "several networks"),
        (lambda: prefixed("colour", nn.Linear(WIDTH, 5)), "no single chain"),
    ],
)
def test_what_could_change_the_outputs_is_refused(tmp_path, extra, message):
    with pytest.raises(InputError, match=message):
        imported(tmp_path, prefixed("model", resnet()) | extra())


LAYOUTS = {
    "timm": lambda plain, ema: {
        "state_dict": plain.state_dict(),
        "state_dict_ema": ema.state_dict(),
    },
    "lightning": lambda plain, ema: {
        "state_dict": ema.state_dict(),
        "current_model_state": plain.state_dict(),
    },
    "one dict": lambda plain, ema: prefixed("model", plain) | prefixed("model_ema.module", ema),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("weights", [None, "ema", "plain"])
def test_ema_or_plain_weights(tmp_path, layout, weights):
    plain, ema = resnet().eval(), resnet().eval()
    network = imported(tmp_path, LAYOUTS[layout](plain, ema), weights=weights).network.eval()
    close(network(IMAGES), (plain if weights == "plain" else ema)(IMAGES).detach())
    with pytest.raises(InputError, match="no such weights"):
        imported(tmp_path, plain.state_dict(), weights="ema")


@pytest.mark.parametrize("saved", [{"gp": "max"}, {"model_kwargs": {"act_layer": "silu"}}])
def test_timms_saved_arguments_are_honoured(tmp_path, saved):
    model = shaken(resnet(global_pool=saved.get("gp", "avg"), **saved.get("model_kwargs", {})))
    content = {
        "state_dict": model.state_dict(),
        "args": argparse.Namespace(model="test_resnet", **saved),
    }
    close(imported(tmp_path, content, None).network.eval()(IMAGES), model(IMAGES).detach())


@pytest.mark.parametrize("arguments", [{"unheard_of": 1}, {"checkpoint_path": "other.pt"}])
def test_or_else_refused(tmp_path, arguments):
    content = {
        "state_dict": resnet().state_dict(),
        "args": {"model": "test_resnet", "model_kwargs": arguments},
    }
    with pytest.raises(InputError, match=next(iter(arguments))):
        imported(tmp_path, content, None)


@pytest.mark.parametrize("backbone", [None, "resnet18"])
def test_each_script_means_its_own_librarys_resnet18(tmp_path, backbone):
    state = torchvision.models.resnet18(num_classes=3).state_dict()
    for saved, expected in (
        ({}, (235, "bicubic")),
        (
            {"val_crop_size": 224, "val_resize_size": 232, "interpolation": "bilinear"},
            (232, "bilinear"),
        ),
    ):
        content = {"model": state, "args": argparse.Namespace(model="resnet18", **saved)}
        preprocessing = imported(tmp_path, content, backbone, {}).preprocessing
        assert (preprocessing.stored_shape[0], preprocessing.interpolation) == expected


def test_class_names_in_a_checkpoint(tmp_path):
    content = {"model": resnet().state_dict(), "class_to_idx": {"a": 2, "b": 0, "c": 1}}
    assert imported(tmp_path, content).classes == ["b", "c", "a"]


def test_inception_rescales_as_its_pretrained_weights_do(tmp_path):
    model = torchvision.models.inception_v3(num_classes=3, transform_input=True, init_weights=False)
    found = imported(tmp_path, shaken(model).state_dict(), "inception_v3", {"image_size": 80})
    assert "transform_input=True" in found.description
    images = torch.randn(2, 3, 80, 80)
    torch.testing.assert_close(found.network.eval()(images), model(images))
    found.network.train()(images).sum().backward()


@pytest.fixture
def timm_folder(tmp_path):
    model = shaken(resnet(act_layer="silu"))
    model.pretrained_cfg |= {"input_size": (3, 24, 40), "mean": (0.1, 0.2, 0.3), "crop_pct": 0.8}
    (tmp_path / "timm").mkdir()
    timm.models._hub.save_for_hf(
        model,
        tmp_path / "timm",
        {"label_names": NAMES},
        {"act_layer": "silu"},
        safe_serialization=True,
    )
    return model, tmp_path / "timm"


def test_a_timm_folder_is_served_as_timm_does_and_leaves_as_one(
    run, no_guard, tmp_path, timm_folder
):
    model, folder = timm_folder
    target = image_tree(tmp_path / "t")
    for path in target.rglob("*.png"):
        Image.open(path).convert("RGB").resize((67, 53)).save(path)

    def check(ours, theirs):
        transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
        found = sfda_engine.predict(ours, target, probabilities=True, quiet=True)
        images = torch.stack([transform(Image.open(target / name)) for name in found.paths])
        assert found.classes == NAMES
        close(found.probabilities, theirs.eval()(images).softmax(1).detach())

    check(folder, model)
    check(folder / "model.safetensors", model)
    result = run(checkpoint=folder, target=target, set={"adapt.augment": "strong"})
    sfda_engine.export(result.folder, format="state-dict", out=tmp_path / "out", force=True)
    check(result.folder, timm.create_model(f"local-dir:{tmp_path / 'out'}", pretrained=True))


def test_a_hub_model_goes_by_its_config(monkeypatch, timm_folder):
    _, folder = timm_folder
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda _, file, **__: folder / file)
    assert formats.import_network("hf-hub:someone/model", ModelOptions()).classes == NAMES
    (folder / "config.json").write_text(json.dumps({"library": "keras"}))
    with pytest.raises(InputError, match="neither timm nor Transformers"):
        formats.import_network("hf-hub:someone/model", ModelOptions())


def test_a_torchvision_model_with_one_channel_and_an_oblong_input(tmp_path):
    model = torchvision.models.shufflenet_v2_x0_5(num_classes=3)
    model.conv1[0] = nn.Conv2d(1, 24, 3, 2, 1, bias=False)
    found = imported(
        tmp_path, shaken(model).state_dict(), "shufflenet_v2_x0_5", {"image_size": "32x64"}
    )
    pixels = torch.tensor(decode(Image.effect_noise((50, 50), 60), found.preprocessing))
    images = found.preprocessing.inputs(pixels[None])
    assert images.shape == (1, 1, 32, 64)
    close(found.network.eval()(images), model(images).detach())


def test_a_model_with_no_linear_layer_trains_its_last_stage(run, no_guard, tmp_path):
    model = torchvision.models.squeezenet1_1(num_classes=3)
    torch.save(shaken(model).state_dict(), tmp_path / "in.pt")
    given = {"checkpoint": tmp_path / "in.pt", "backbone": "squeezenet1_1", "image_size": 32}
    options = {"plugin": "auto", "set": {"auto.settled_below": 0, "adapt.steps_per_epoch": 2}}
    options["set"]["auto.fewest_per_class"] = 0  # To an untrained network, all images look alike.
    moved = changed(model.state_dict(), run(**given, **options).state_dict())
    assert moved == {"classifier.1.weight", "classifier.1.bias"}
    with pytest.raises(InputError, match="no linear layer"):
        run(**given, depth="head")


def test_verify_takes_only_the_owners_preprocessing_and_activation(run, tmp_path):
    model, target = responsive(shaken(resnet(mlp(nn.Tanh)))), image_tree(tmp_path / "t")
    torch.save(model.state_dict(), tmp_path / "in.pt")
    steps = torchvision.transforms
    transform = steps.Compose([steps.Resize(32), steps.ToTensor(), steps.Normalize(0.5, 0.1)])
    rows = [["path", *NAMES[::-1]]]
    for path in sorted(target.rglob("*.png"))[:4]:
        given = model(transform(Image.open(path).convert("RGB"))[None]).softmax(1)[0].flip(0)
        rows.append([str(path.relative_to(tmp_path)), *(f"{value:.4f}" for value in given)])
    (tmp_path / "own.csv").write_text(as_csv(rows))
    right = {"checkpoint": tmp_path / "in.pt", "backbone": "test_resnet", "target": target}
    right |= {"image_size": 32, "crop": 1, "interpolation": "bilinear", "mean": 0.5, "std": 0.1}
    right |= {"head_activation": "tanh", "classes": NAMES, "verify": tmp_path / "own.csv"}
    run(**right)
    for wrong in ({"std": 0.25}, {"head_activation": None}, {"classes": NAMES[::-1]}):
        with pytest.raises(InputError, match="--verify: the model differs"):
            run(**right | wrong)


def test_evaluate_takes_a_checkpoint_on_the_command_line(tmp_path):
    model = resnet()
    model.fc.weight.data.zero_(), model.fc.bias.data.copy_(torch.tensor([0, 1, 0]))
    torch.save({"model": model.state_dict(), "classes": NAMES}, tmp_path / "in.pt")
    options = (
        "--backbone",
        "test_resnet",
        "--image-size",
        "16x32",
        "--backbone-argument",
        "global_pool=max",
    )
    done = cli("evaluate", tmp_path / "in.pt", image_tree(tmp_path / "t"), *options, "--json")
    assert json.loads(done.stdout)["per_class"] == {"across": 0, "down": 100, "slant": 0}
    assert "global_pool=max" in done.stderr
    assert "leaked" not in done.stderr  # As Triton says of objects that are not collected at exit.

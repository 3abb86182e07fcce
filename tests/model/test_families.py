"""A small model of each family matches its owner, takes a training step, and leaves as it came."""

import re

import pytest
import timm
import torch
import torchvision

from helpers import shaken
from sfda_engine.model.assembly import ModelOptions
from sfda_engine.model.exporting import plain_state_dict
from sfda_engine.model.formats import import_network
from sfda_engine.model.network import Model
from sfda_engine.model.runtime import Runtime
from sfda_engine.model.storage import load_model, read_saved, save_model

QUICK = [
    *("mobileone_s0", "fastvit_t8", "repvgg_a0", "deit_tiny_distilled_patch16_224", "levit_128s"),
    *("repvit_m0_9", "dla46_c", "dpn48b", "torchvision:regnet_x_400mf", "torchvision:mnasnet0_5"),
    *("torchvision:googlenet", "torchvision:squeezenet1_1"),
]
MOST_PARAMETERS = 320e6
"""The few families whose smallest model is larger would not fit a laptop's memory here."""


def families():
    prefix = {
        re.match("[a-z]+(_v[23]_)?", name)[0]
        for name in torchvision.models.list_models(torchvision.models)
    }
    return [*timm.list_modules(), *(f"torchvision:{each}" for each in sorted(prefix))]


def smallest(family):
    if family.startswith("torchvision:"):
        names = torchvision.models.list_models(torchvision.models, f"{family[12:]}*")
        sizes = {
            f"torchvision:{n}": torchvision.models.get_model_weights(n).DEFAULT.meta["num_params"]
            for n in names
        }
    else:
        sizes = {}
        for name in timm.list_models(module=family)[:40]:
            with torch.device("meta"):
                sizes[name] = sum(value.numel() for value in timm.create_model(name).parameters())
    if not sizes or min(sizes.values()) > MOST_PARAMETERS:
        pytest.skip("no small model")
    return min(sizes, key=sizes.get)


def owners_model(name):
    if not name.startswith("torchvision:"):
        model = timm.create_model(name, num_classes=3)
        size = model.pretrained_cfg["input_size"][-1]
        return model, size if model.pretrained_cfg.get(
            "fixed_input_size"
        ) or name not in QUICK else 64
    rescaling = (
        {"transform_input": True, "init_weights": False}
        if re.search("googlenet|inception", name)
        else {}
    )
    model = torchvision.models.get_model(name[12:], num_classes=3, **rescaling)
    return model, 64 if name in QUICK else 299 if "inception" in name else 224


def check(name, folder):
    model, size = owners_model(name)
    torch.save(given := shaken(model).state_dict(), folder / "in.pt")
    spelt = name if ":" in name else f"timm:{name}"
    imported = import_network(str(folder / "in.pt"), ModelOptions(spelt, {"image_size": size}))
    network, images = imported.network.eval(), torch.randn(2, *imported.preprocessing.input_shape)

    def check_equal(actual, expected):
        torch.testing.assert_close(
            actual, expected, rtol=0, atol=1e-4 * max(1, expected.abs().max())
        )

    with torch.no_grad():
        check_equal(network(images), model(images))
    runtime = Runtime.choose("cpu", "float32", imported.preprocessing)
    runtime.place(network.train())
    logits = network.classifier(network.neck(runtime.backbone(network, images)))
    torch.nn.functional.cross_entropy(logits, torch.arange(2)).backward()
    assert (
        next(p for p in network.backbone.parameters() if p.ndim > 1 and p.grad is not None)
        .grad.isfinite()
        .all()
    )
    torch.nn.utils.clip_grad_norm_(network.parameters(), 1)
    torch.optim.SGD(network.parameters(), 0.01).step()

    save_model(Model([network], "abc", imported.preprocessing), folder / "model")
    exported = plain_state_dict(read_saved(folder / "model"))
    assert [(k, v.shape) for k, v in exported.items()] == [(k, v.shape) for k, v in given.items()]
    model.load_state_dict(exported)
    with torch.no_grad():
        check_equal(load_model(folder / "model")(images), model(images))
    for path in folder.iterdir():
        path.unlink()


@pytest.mark.parametrize("name", QUICK)
def test_the_unusual_ones(name, tmp_path):
    check(name, tmp_path)


@pytest.mark.sweep
@pytest.mark.parametrize("family", families())
def test_every_family(family, tmp_path):
    check(smallest(family), tmp_path)

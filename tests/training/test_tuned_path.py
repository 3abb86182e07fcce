"""The engine's shortcuts give what plain PyTorch gives."""

import copy

import numpy as np
import pytest
import timm
import torch
from torch import nn
from torch.nn import functional as F

import sfda_engine
from helpers import changed, close, history, plugin_file, weights
from sfda_engine.functional import centroid_labels
from sfda_engine.model.backbones import backbone_stages
from sfda_engine.model.prefix import Cut
from sfda_engine.training import inputs as feeding


def plain_shot_loss(logits, labels):
    p = logits.softmax(dim=1)
    mean = p.mean(dim=0)
    terms = [-(p * (p + 1e-5).log()).sum(dim=1).mean(), (mean * (mean + 1e-5).log()).sum()]
    return [*terms, 0.3 * F.cross_entropy(logits, labels)]


def test_losses_gradients_and_updates_equal_a_plain_loops(run, stripes, tmp_path, no_guard):
    torch.manual_seed(0)
    model = timm.create_model("test_resnet", num_classes=3, zero_init_last=False)
    spy = plugin_file(
        tmp_path,
        f"""
        @hookimpl
        def modules(self, context):
            for name, value in context.network.backbone.named_parameters():
                value.register_hook(lambda g, n=name: self.keep(n, g))
            return {{}}

        def keep(self, name, gradient):
            self.memory.setdefault(name, gradient.clone())

        @hookimpl
        def after_epoch(self):
            torch.save(self.memory, {str(tmp_path / "first.pt")!r})
        """,
    )
    served = {"image_size": 16, "crop": 1, "mean": 0.5, "std": 0.25, "class_prior": "uniform"}
    result = run(checkpoint=model, plugin=["shot", spy], epochs=3, batch_size=96, **served)

    pixels = torch.tensor(np.load(stripes / "target.npz")["images"])
    images = ((pixels / 255 - 0.5) / 0.25)[:, None].repeat(1, 3, 1, 1)
    trained = {name: value for name, value in model.named_parameters() if "fc" not in name}
    optimizer = torch.optim.SGD(trained.values(), momentum=0.9, weight_decay=1e-3, nesterov=True)
    for step, line in enumerate(history(result), start=1):
        with torch.no_grad():
            features = model.eval().forward_head(model.forward_features(images), pre_logits=True)
            labels = centroid_labels(features, model.fc(features).softmax(dim=1))
        terms = plain_shot_loss(model.train()(images), labels)
        close(torch.stack(terms), list(line["losses"].values()), 1e-4)
        optimizer.zero_grad()
        sum(terms).backward()
        if step == 1:
            gradients = {name: value.grad for name, value in trained.items()}
            torch.testing.assert_close(
                torch.load(tmp_path / "first.pt"), gradients, atol=1e-4, rtol=1e-3
            )
        optimizer.param_groups[0]["lr"] = 0.001 * (1 + 10 * step / 3) ** -0.75
        optimizer.step()
    torch.testing.assert_close(result.state_dict(), model.state_dict(), atol=1e-4, rtol=1e-3)


def test_cached_features_train_as_a_frozen_backbone_does(run, tmp_path, no_guard):
    frozen = plugin_file(
        tmp_path,
        """
        @hookimpl
        def stages(self, setup):
            return [setup.adapt_stage(trains=("neck",))]
        """,
    )
    torch.testing.assert_close(
        weights(run(depth="head")), weights(run(plugin=[frozen, "shot"])), atol=1e-4, rtol=1e-3
    )


def test_a_frozen_prefix_runs_once_and_keeps_its_statistics(run, stripes, monkeypatch, no_guard):
    seen, forward = [], nn.Conv2d.forward

    def counting(layer, inputs):
        outputs = forward(layer, inputs)
        if layer.in_channels == 1 and len(inputs) > 2:
            seen.append(len(inputs))
            assert not outputs.requires_grad
        return outputs

    monkeypatch.setattr(nn.Conv2d, "forward", counting)
    cached = weights(run(depth=1, epochs=4))
    assert sum(seen) == 2 * 96  # The source model's scores, and then the cache.
    moved = changed(cached, weights(stripes / "model"))
    assert {key.split(".")[2] for key in moved if "backbone" in key} == {"1"}
    monkeypatch.setattr(feeding, "ACTIVATION_BYTES", 0)
    torch.testing.assert_close(cached, weights(run(depth=1, epochs=4)), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("name", ["test_resnet", "test_vit", "test_convnext", "test_efficientnet"])
def test_any_backbone_can_be_cut_before_its_last_stage(name):
    backbone, images = timm.create_model(name, num_classes=0).eval(), torch.randn(5, 3, 160, 160)
    frozen = {value for stage in backbone_stages(backbone)[:-1] for value in stage}
    cut = Cut.find(backbone, frozen, images[:2])
    torch.testing.assert_close(cut.second_half(cut.first_half(images)), backbone(images))


def test_there_is_no_cut_if_something_goes_around_it():
    class Skipping(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)

        def forward(self, images):
            return (self.second(self.first(images)) + images).flatten(1)

    backbone = Skipping()
    assert Cut.find(backbone, set(backbone.first.parameters()), torch.randn(2, 1, 4, 4)) is None


def test_bfloat16_trains_alike_and_predictions_are_the_saved_models(run, stripes, no_guard):
    exact, mixed = run(precision="float32"), run(precision="bfloat16")
    assert changed(weights(exact), weights(mixed))
    close(*(list(history(each)[0]["losses"].values()) for each in (exact, mixed)), 0.03)
    written = (mixed.folder / "predictions.csv").read_text()
    assert sfda_engine.predict(mixed.folder, stripes / "target.npz").csv() == written


def test_the_callers_random_generator_is_left_alone(run):
    before = copy.deepcopy(torch.get_rng_state())
    run()
    assert torch.get_rng_state().equal(before)

from unittest import mock

import numpy as np
import pytest
import timm
import torch

import sfda_engine
from helpers import changed, history, plugin_file, weights
from sfda_engine.testing import toy
from sfda_plugins.auto.evidence import Evidence
from sfda_plugins.bn_stats.plugin import is_clearer
from sfda_plugins.propagation import plugin as propagation


def stages(result):
    return list(dict.fromkeys(line["stage"] for line in history(result)))


def test_it_is_the_default_and_goes_deep_on_the_demo(tmp_path):
    result = sfda_engine.adapt(out=tmp_path, quiet=True, report=False)
    assert stages(result) == ["source", "deepen"]
    assert "Chose to train every layer" in result.reason
    assert result.accuracy_after > result.accuracy_before + 15


def test_it_trains_no_backbone_weight_if_the_statistics_are_enough(run):
    result = run(plugin="auto", epochs=None)
    assert stages(result) in (["bn-stats"], ["bn-stats", "adapt"])
    assert "Chose the target's own statistics" in result.reason
    assert result.accuracy_after > result.accuracy_before


def test_depth_caps_it(run, stripes):
    result = run(plugin="auto", epochs=None, depth="head")
    moved = changed(weights(result), weights(stripes / "model"))
    assert not any("backbone" in key for key in moved)
    assert set(stages(result)) <= {"adapt"}


@pytest.mark.parametrize("depth", [None, "head"])
def test_it_keeps_the_source_model_when_there_is_no_shift(run, stripes, tmp_path, depth):
    target = toy.save(tmp_path / "same.npz", *toy.stripes(96, seed=5))
    result = run(plugin="auto", epochs=None, depth=depth, target=target)
    assert result.verdict == "kept_source"
    assert not changed(weights(result), weights(stripes / "model"))


def test_it_keeps_the_source_model_for_a_handful_of_images(run, tmp_path):
    target = toy.save(tmp_path / "few.npz", *toy.stripes(9, seed=5, shifted=True))
    result = run(plugin="auto", epochs=None, target=target)
    assert (result.verdict, "too few" in result.reason) == ("kept_source", True)


@pytest.mark.parametrize("name", ["test_vit", "convnext_atto"])
def test_it_mends_a_layernorm_backbones_plain_classifier(run, tmp_path, name):
    """Flat colours cluster under any backbone."""
    torch.manual_seed(0)
    model = timm.create_model(name, num_classes=3, **({"img_size": 32} if "vit" in name else {}))
    for value in model.parameters():
        value.data += 0.02 * torch.randn_like(value)
    random, labels = np.random.default_rng(0), np.arange(150) % 3
    noise = random.normal(0, 8, (150, 3))
    colours = (60 + 120 * np.eye(3))[labels] + noise
    images = np.broadcast_to(colours[:, None, None].astype(np.uint8), (150, 32, 32, 3))
    with torch.no_grad():
        inputs = torch.tensor(images).permute(0, 3, 1, 2) / 127.5 - 1
        features = model.eval().forward_head(model.forward_features(inputs), pre_logits=True)
        # It leans on the noise in the colours, as a model leans on what changes between sites.
        wanted = torch.tensor(2 * np.eye(3)[labels] + noise / 8, dtype=torch.float32)
        classifier = model.get_classifier()
        classifier.weight.copy_((torch.linalg.pinv(features, rtol=1e-6) @ wanted).T)
        classifier.bias.zero_()
    target = toy.save(tmp_path / "colours.npz", images, labels)
    served = {"image_size": 32, "crop": 1, "mean": 0.5, "std": 0.5}
    result = run(plugin="auto", epochs=None, checkpoint=model, target=target, **served)
    assert result.accuracy_after > result.accuracy_before + 3
    model.load_state_dict(result.state_dict())


def test_the_targets_statistics_must_inform_and_not_just_spread():
    piled = torch.tensor([[0.6, 0.2, 0.2]] * 3)
    sure = torch.tensor([[0.95, 0.03, 0.02]] * 3)
    varied = 0.2 + 0.4 * torch.eye(3)
    assert is_clearer(piled, varied)
    assert not is_clearer(sure, varied)
    assert is_clearer(sure, varied, prior=torch.full((3,), 1 / 3))
    assert not is_clearer(varied, piled)


def test_smoothing_alone_is_no_evidence_of_a_shift():
    assert not Evidence(before=0.23, after=0.16, class_size=30).clearer
    assert Evidence(before=0.28, after=0.05, class_size=30).clearer


def test_a_model_that_a_shift_has_blinded_is_told_from_a_one_class_target(run, tmp_path):
    images, labels = toy.stripes(240, seed=6)
    dim = toy.save(tmp_path / "dim.npz", 200 + images // 16, labels)
    blinded = run(plugin="auto", epochs=None, target=dim)
    assert (blinded.accuracy_before < 40, blinded.accuracy_after > 90) == (True, True)
    one = run(
        plugin="auto", epochs=None, target=toy.save(tmp_path / "one.npz", images[labels == 0])
    )
    assert (one.verdict, "--class-prior uniform" in one.reason) == ("kept_source", True)


def test_labels_are_propagated_once_for_a_choice_and_its_first_epoch(run, tmp_path, monkeypatch):
    spy = mock.Mock(wraps=propagation.propagated)
    monkeypatch.setattr(propagation, "propagated", spy)
    body = """
        @hookimpl
        def start_stage(self, context):
            context.pseudo_labels()

        @hookimpl
        def after_epoch(self, context):
            context.pseudo_labels()
    """
    run(plugin=["self-training", "propagation", plugin_file(tmp_path, body)], epochs=2)
    # Labels from after an epoch are not reused, since a resumed run would lack them.
    assert spy.call_count == 4

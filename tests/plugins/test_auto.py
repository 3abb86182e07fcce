import tomllib
from unittest import mock

import numpy as np
import pytest
import timm
import torch
from torch import nn
from torch.nn import functional as F

import sfda_engine
from helpers import changed, close, history, plugin_file, weights
from sfda_engine.testing import toy
from sfda_plugins.auto import head
from sfda_plugins.propagation import plugin as propagation
from sfda_plugins.propagation.balance import evidence_from_clusters, evidence_from_logits


def stages(result):
    return list(dict.fromkeys(line["stage"] for line in history(result)))


def test_it_is_the_default_and_goes_deep_on_the_demo(tmp_path):
    result = sfda_engine.adapt(out=tmp_path, quiet=True, report=False)
    assert stages(result) == ["source", "deepen", "adapt"]
    assert "Chose to train the backbone" in result.reason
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


def test_a_model_that_a_shift_has_blinded_is_told_from_a_one_class_target(run, tmp_path):
    images, labels = toy.stripes(240, seed=6)
    dim = toy.save(tmp_path / "dim.npz", 220 + images // 24, labels)
    blinded = run(plugin="auto", epochs=None, target=dim)
    assert (blinded.accuracy_before < 40, blinded.accuracy_after > 90) == (True, True)
    one = run(
        plugin="auto", epochs=None, target=toy.save(tmp_path / "one.npz", images[labels == 0])
    )
    assert one.verdict == "kept_source"


@pytest.mark.parametrize(("contrast", "believed"), [(1, True), (0.65, False)])
def test_labels_that_pile_up_are_believed_only_without_a_shift(run, tmp_path, contrast, believed):
    images, labels = toy.stripes(240, seed=6)
    one = (128 + contrast * (images[labels == 0] - 128.0)).astype(np.uint8)
    result = run(target=toy.save(tmp_path / "one.npz", one), epochs=1)
    assert ("most images one class" in result.reason) == believed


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
    plugins = ["self-training", "propagation", plugin_file(tmp_path, body)]
    run(plugin=plugins, epochs=2, class_prior="uniform")
    # Labels from after an epoch are not reused, since a resumed run would lack them.
    assert spy.call_count == 4


ALWAYS_DEEP = {"auto.biased_below": 0, "auto.consistent_from": 0, "auto.settled_below": 0}
ALWAYS_DEEP["auto.fewest_to_relearn"] = 0


@pytest.mark.parametrize("depth", ["head", "all"])
def test_the_training_options_act_on_every_stage_that_trains(run, no_guard, depth):
    def adapted(**changes):
        given = {"epochs": 1, "batch_size": 32, "learning_rate": 0.002} | changes
        return run(
            plugin="auto", depth=depth, set=ALWAYS_DEEP | {"adapt.steps_per_epoch": 5}, **given
        )

    first, longer = adapted(), adapted(epochs=2)
    trained = {line["stage"]: line["epochs"] for line in history(longer) if line["losses"]}
    assert trained == {"adapt": 2} | ({"deepen": 2} if depth == "all" else {})
    for other in (longer, adapted(batch_size=16), adapted(learning_rate=0.02)):
        moved = changed(weights(first), weights(other))
        assert any(("backbone" if depth == "all" else "classifier") in key for key in moved)


def test_a_limit_on_depth_also_holds_for_the_statistics(run, stripes, no_guard):
    result = run(plugin="auto", depth=1, set=ALWAYS_DEEP)
    moved = changed(weights(result), weights(stripes / "model"))
    assert any("backbone.1." in key for key in moved)
    assert not any("backbone.0." in key for key in moved)


def test_a_relative_step_does_not_depend_on_the_scale_of_the_weights(run, no_guard):
    def trained(scale):
        torch.manual_seed(0)
        layers = nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8, eps=1e-12), nn.ReLU()
        model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 3))
        model[0].weight.data *= scale
        served = {"image_size": 16, "crop": 1, "mean": 0.5, "std": 0.5, "class_prior": "uniform"}
        recipe = {"adapt.optimizer": "relative_adam", "adapt.weight_decay": 0}
        result = run(checkpoint=model, plugin="shot-im", set=recipe, precision="float32", **served)
        return model[0].weight / scale, result.state_dict()["0.weight"] / scale

    (before, small), (_, large) = trained(1), trained(64)
    assert (small - before).abs().max() > 1e-4
    close(large, small, 1e-6)


def colour_task(classes=3, bias=True, overlap=0):
    """A linear model of textured colours, which leans on the texture and is overconfident."""
    random, labels = np.random.default_rng(0), np.arange(60 * classes) % classes
    colours = (70 + 100 * np.eye(3))[labels][:, None, None] + random.normal(
        0, 30, (len(labels), 4, 4, 3)
    )
    colours += random.normal(0, overlap, (len(labels), 1, 1, 3))
    images = colours.repeat(4, axis=1).repeat(4, axis=2).clip(0, 255).astype(np.uint8)
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(3, 3, 1, bias=False),
        nn.AvgPool2d(4),
        nn.Flatten(),
        nn.Linear(48, classes, bias=bias),
    )
    model[0].weight.data = torch.eye(3)[:, :, None, None]
    texture = torch.randn(classes, 3, 16)
    texture -= texture.mean(dim=2, keepdim=True)
    model[3].weight.data = (torch.eye(3)[:classes, :, None] + 9 * texture).flatten(1)
    return model, images, labels


SERVED = {"image_size": 16, "crop": 1, "mean": 0.5, "std": 0.5, "plugin": "auto", "epochs": None}


def exported_confidence(model, result, images):
    model.load_state_dict(result.state_dict())
    with torch.no_grad():
        return model(torch.tensor(images).permute(0, 3, 1, 2) / 127.5 - 1).softmax(1).amax(1)


@pytest.mark.parametrize(("classes", "bias"), [(3, True), (3, False), (2, True)])
def test_it_gains_and_the_exported_confidence_is_near_the_accuracy(run, tmp_path, classes, bias):
    model, images, labels = colour_task(classes, bias, overlap=45)
    result = run(checkpoint=model, target=toy.save(tmp_path / "t.npz", images, labels), **SERVED)
    assert result.accuracy_after > result.accuracy_before + 5
    confidence = float(exported_confidence(model, result, images).mean())
    assert confidence == pytest.approx(result.confidence_after, abs=1e-3)
    assert 100 * confidence == pytest.approx(result.accuracy_after, abs=15)


def test_blank_frames_get_no_confidence_and_cost_the_others_nothing(run, tmp_path):
    model, images, labels = colour_task()
    blank = np.random.default_rng(1).integers(10, 12, (40, 16, 16, 3), dtype=np.uint8)
    scored = toy.save(tmp_path / "scored.npz", images, labels)
    junk = toy.save(tmp_path / "junk.npz", np.concatenate([images, blank]))
    clean, mixed = (run(checkpoint=model, target=x, eval=scored, **SERVED) for x in (scored, junk))
    assert mixed.accuracy_after >= clean.accuracy_after - 2
    assert exported_confidence(model, mixed, blank).max() < 0.6


def test_copies_of_an_image_count_once(run, tmp_path):
    model, images, labels = colour_task()
    copies = toy.save(tmp_path / "8.npz", images.repeat(8, axis=0), labels.repeat(8))
    single = toy.save(tmp_path / "1.npz", images, labels)
    once, often = (run(checkpoint=model, target=x, **SERVED) for x in (single, copies))
    assert often.accuracy_after >= once.accuracy_after - 2


def test_one_image_many_times_is_too_few(run, tmp_path):
    target = toy.save(tmp_path / "t.npz", toy.stripes(1, seed=0)[0].repeat(40, axis=0))
    assert "too few" in run(plugin="auto", target=target).reason


@pytest.mark.parametrize("seed", range(5))
def test_the_discriminant_of_round_clusters_is_bayes_rule(seed):
    generator = torch.Generator().manual_seed(seed)
    centres, prior = torch.randn(3, 4, generator=generator), torch.tensor([0.6, 0.3, 0.1])
    labels = torch.multinomial(prior, 20_000, replacement=True, generator=generator)
    features = 5 + centres[labels] + torch.randn(20_000, 4, generator=generator)
    fitted = head.linear_discriminant(features, F.one_hot(labels).float(), shrinkage=0.5)
    exact = prior.log() - torch.cdist(features, 5 + centres) ** 2 / 2
    found = F.pad(features, (0, 1), value=1) @ fitted.T
    assert (found.softmax(1) - exact.softmax(1)).abs().mean() < 0.01


def test_even_classes_are_told_from_missing_ones_and_two_give_no_evidence():
    def evidence(present, classes, bias=0):
        labels = torch.arange(600) % present
        noise = torch.randn(600, classes, generator=torch.Generator().manual_seed(0))
        logits = 5 * F.one_hot(labels, classes) + noise + bias * torch.eye(classes)[0]
        return evidence_from_logits(logits) * evidence_from_clusters(labels, classes)

    assert evidence(10, 10) == evidence(10, 10, bias=9) == pytest.approx(8 / 9)
    assert evidence(3, 10) == evidence(1, 10) == evidence(2, 2) == 0


def test_images_past_the_graphs_limit_follow_their_neighbours(run, tmp_path, monkeypatch):
    monkeypatch.setattr(propagation, "graph_rows", lambda _: 100)
    model, images, labels = colour_task()
    seen = """
        @hookimpl
        def finish_stage(self, labels):
            torch.save(labels.classes, __file__ + ".pt")
    """
    target, spy = toy.save(tmp_path / "t.npz", images, labels), plugin_file(tmp_path, seen)
    result = run(checkpoint=model, target=target, **SERVED | {"plugin": ["auto", spy]})
    assert result.accuracy_after > result.accuracy_before + 5
    assert torch.load(f"{spy}.pt").bincount().tolist() == pytest.approx([60] * 3, abs=4)


def test_typed_options_beat_a_saved_config_in_both_stages(run, tmp_path):
    first = run(plugin="auto", epochs=None, depth="all", set={"deepen.batch_size": 20})
    options = {
        "config": first.folder / "config.toml",
        "quiet": True,
        "set": {"deepen.learning_rate": 0.5},
    }
    again = sfda_engine.adapt(out=tmp_path / "b", epochs=3, learning_rate=1e-4, **options)
    saved = tomllib.loads((again.folder / "config.toml").read_text())
    keys = ("epochs", "learning_rate", "batch_size")
    assert [saved["deepen"][key] for key in keys] == [3, 0.5, 20]
    assert [saved["adapt"][key] for key in keys] == [3, 1e-4, 64]


def test_its_labels_alone_bring_neither_statistics_nor_a_new_classifier(run, stripes, no_guard):
    result = run(plugin=["shot", "auto:labels"], set={"auto.settled_below": 0})
    moved = changed(weights(result), weights(stripes / "model"))
    assert moved
    assert not any("classifier" in key for key in moved)
    assert "statistics" not in result.reason


def test_relative_steps_move_a_tensor_that_starts_at_zero(run, tmp_path, no_guard):
    model, images, labels = colour_task()
    options = SERVED | {
        "plugin": "shot",
        "depth": "head",
        "set": {"adapt.optimizer": "relative_adam"},
    }
    result = run(checkpoint=model, target=toy.save(tmp_path / "t.npz", images, labels), **options)
    assert weights(result)["0.neck.0.weight"].abs().max() > 0

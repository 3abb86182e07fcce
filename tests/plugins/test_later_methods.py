import pytest
import torch
from torch import nn

import sfda_engine
from helpers import changed, close, history, weights
from sfda_engine import InputError
from sfda_engine.testing import toy
from sfda_plugins.colearn.plugin import guide_probabilities, joint_labels
from sfda_plugins.neighbourhood import maths

P = torch.tensor([[0.9, 0.1], [0.2, 0.8], [0.5, 0.5]])


def test_attraction_adds_weighted_dot_products():
    scores = torch.tensor([[[1.0, 0], [0, 1]]])
    close(maths.attraction(P[:1], scores, torch.tensor([[1, 0.1]])), -(0.9 + 0.1 * 0.1))


def test_only_reciprocal_neighbours_count_in_full():
    weights = maths.reciprocal_weights(torch.tensor([4]), torch.tensor([[[4, 1], [2, 3]]]), 0.1)
    close(weights, [[1, 0.1]])


def test_dispersion_leaves_out_an_images_own_product():
    close(maths.dispersion(P, torch.tensor([0.5, 0.5])), 2 * (0.26 + 0.5 + 0.5) / 3)


def test_aad_keeps_few_classes_together(run):
    result = run(plugin="aad", epochs=15)
    assert (result.verdict, result.accuracy_after >= 95) == ("adapted", True)


def test_colearn_labels_where_the_sides_agree_or_one_is_sure():
    sure, other, unsure = [0.8, 0.1, 0.1], [0.1, 0.8, 0.1], [0.3, 0.3, 0.4]
    own = torch.tensor([unsure, sure, unsure, sure, [0.4, 0.3, 0.3]])
    guided = torch.tensor([unsure, unsure, other, other, unsure])
    classes, counted = joint_labels(own, guided, 0.5)
    assert counted.tolist() == [True, True, True, False, False]
    assert classes[:3].tolist() == [2, 0, 1]


def test_the_guide_follows_its_own_clusters():
    features = torch.tensor([[5.0, 0], [5, 0.1], [0, 5], [0.1, 5]])
    own = torch.tensor([[0.9, 0.1], [0.4, 0.6], [0.1, 0.9], [0.2, 0.8]])
    assert guide_probabilities(features, own, 0.01).argmax(dim=1).tolist() == [0, 0, 1, 1]


def test_a_guide_is_recorded_and_stays_out_of_the_model(run, stripes):
    result = run(plugin="colearn", guide=nn.Sequential(nn.Flatten(), nn.Linear(256, 8)))
    assert result.guide
    assert weights(result).keys() == weights(stripes / "model").keys()


def test_a_transformers_folder_can_guide(run, tmp_path):
    from transformers import Dinov2Config, Dinov2Model

    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 28}
    Dinov2Model(Dinov2Config(**sizes)).save_pretrained(tmp_path / "guide")
    settings = '{"image_mean": [0.5, 0.5, 0.5], "image_std": [0.5, 0.5, 0.5]}'
    (tmp_path / "guide/preprocessor_config.json").write_text(settings)
    result = run(plugin="colearn", guide=tmp_path / "guide")
    assert history(result)[0]["losses"]["pseudo_label"] > 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"plugin": "colearn"}, "Add --guide"),
        ({"plugin": "shot", "guide": "resnet18"}, "would not use a guide"),
        ({"plugin": "colearn", "guide": "resnet1"}, "Did you mean"),
        ({"plugin": "propagation"}, "gives no loss"),
    ],
)
def test_what_cannot_work_is_refused(run, options, message):
    with pytest.raises(InputError, match=message):
        run(**options)


def test_bn_stats_gives_the_targets_mean_and_changes_no_weight(run, stripes, tmp_path, no_guard):
    images, _ = toy.stripes(128, seed=1, shifted=True)
    result = run(plugin="bn-stats", epochs=None, target=toy.save(tmp_path / "t.npz", images))
    moved = changed(weights(result), weights(stripes / "model"))
    assert {key.rpartition(".")[2] for key in moved} == {
        "running_mean",
        "running_var",
        "num_batches_tracked",
    }
    model = sfda_engine.load_model(result.folder)
    convolution, norm = model.networks[0].backbone[0][:2]
    inputs = model.preprocessing.inputs(torch.from_numpy(images)[..., None])
    close(norm.running_mean, convolution(inputs).mean(dim=(0, 2, 3)))


def test_tent_trains_only_normalisation(run, stripes, no_guard):
    result = run(plugin="tent")
    layers = {
        key.rpartition(".")[0] for key in changed(weights(result), weights(stripes / "model"))
    }
    assert layers == {"0.backbone.0.1", "0.backbone.1.1", "0.neck.1"}
    assert history(result)[-1]["stage"] == "bn-stats"


def test_tensorboard_gets_losses_but_no_accuracy(run):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    result = run(plugin=["shot", "tensorboard"])
    events = EventAccumulator(str(result.folder / "tensorboard")).Reload()
    logged = {event.step: event.value for event in events.Scalars("adapt/entropy")}
    close([logged[1], logged[2]], [line["losses"]["entropy"] for line in history(result)])
    assert not any("accuracy" in tag for tag in events.Tags()["scalars"])

"""SHOT, rotation and labeling transfer. Expected values are the specifications' own."""

import pytest
import torch

import sfda_engine
from helpers import changed, close, history, weights
from sfda_engine import Stage
from sfda_engine.testing import toy
from sfda_engine.training.source import supervised_loss
from sfda_plugins.labeling_transfer import maths
from sfda_plugins.rotation.plugin import rotated


def test_smoothed_cross_entropy():
    close(supervised_loss(torch.tensor([[2.0, 0, -1]]), torch.tensor([0])), 0.336513)


def test_the_rate_schedule():
    stage = Stage(name="any", epochs=1)
    close([stage.rate_factor(49, 100), stage.rate_factor(99, 100)], [0.260847, 0.165560])


def test_the_confident_split():
    entropies = torch.tensor([0.1, 0.2, 0.9, 0.3, 0.8, 0.05, 0.15])
    chosen = maths.confident_rows(entropies, torch.tensor([0, 0, 0, 1, 1, 1, 1]))
    assert chosen.nonzero()[:, 0].tolist() == [0, 1, 5, 6]


def test_the_guess_and_its_loss():
    guessed = maths.guess(torch.tensor([[0.6, 0.4]]), torch.tensor([[0.8, 0.2]]))
    close(guessed, [[0.844828, 0.155172]])
    close(maths.consistency_loss(torch.tensor([[0.5, 0.5]]), guessed), 0.118906)


def test_interleaving_exchanges_thirds_and_undoes_itself():
    order = maths.interleaving(4)
    assert order.view(3, 4).tolist() == [[0, 5, 10, 11], [4, 1, 6, 7], [8, 9, 2, 3]]
    assert order[order].tolist() == list(range(12))


def test_a_quarter_turn_is_anticlockwise():
    images = torch.tensor([[[[1.0, 2], [3, 4]]]]).repeat(2, 1, 1, 1)
    assert rotated(images, torch.tensor([1, 0]))[:, 0].tolist() == [
        [[2, 4], [1, 3]],
        [[1, 2], [3, 4]],
    ]


def test_shot_keeps_the_classifier_fixed(run, stripes, no_guard):
    moved = changed(weights(run()), weights(stripes / "model"))
    assert any("backbone" in key for key in moved)
    assert not any("classifier" in key for key in moved)


def test_shot_plus_plus_scores_each_stage_that_changes_the_model(run, no_guard):
    result = run(plugin="shot++", set={"labeling-transfer.epochs": 1, "rotation-warmup.epochs": 1})
    assert [line["stage"] for line in history(result)] == [
        *("rotation-warmup", "adapt", "adapt", "labeling-transfer")
    ]
    assert [stage["name"] for stage in result.stages] == ["adapt", "labeling-transfer"]
    assert result.stages[-1]["accuracy"] == result.accuracy_after


def test_labeling_transfer_is_skipped_when_it_cannot_split(run, tmp_path):
    images, _ = toy.stripes(2, seed=0)
    images[1] = images[0] // 2 + images[1] // 2
    lopsided = toy.save(tmp_path / "one_unsure.npz", images[[0] * 9 + [1]])
    result = run(plugin="labeling-transfer", target=lopsided, epochs=None)
    assert result.verdict == "kept_source"
    assert "each side needs two" in result.reason


def test_several_sources_predict_as_the_mean_of_their_members(run, stripes, tmp_path):
    other = sfda_engine.train_source(
        stripes / "source.npz",
        backbone="lenet-bn",
        image_size=16,
        epochs=2,
        seed=1,
        out=tmp_path / "other",
        quiet=True,
    )
    result = run(checkpoint=[stripes / "model", other.folder])
    whole, *members = (
        sfda_engine.predict(model, stripes / "target.npz", probabilities=True).probabilities
        for model in (result.folder, *sorted((result.folder / "members").iterdir()))
    )
    assert not members[0].allclose(members[1], atol=1e-3)
    close(whole, (members[0] + members[1]) / 2)
    with pytest.raises(sfda_engine.InputError, match="ensemble of 2"):
        sfda_engine.export(result.folder, format="state-dict", out=tmp_path / "one.pt")


def test_an_open_set_model_calls_a_lone_stranger_unknown(run, tmp_path):
    images, labels = toy.stripes(120, seed=3)
    images[90:] = torch.randint(100, 156, (30, 16, 16), generator=torch.Generator().manual_seed(0))
    labels[90:] = 7
    result = run(target=toy.save(tmp_path / "open.npz", images, labels), open_set=True)
    assert result.mean_class_accuracy_after > 85
    for row, expected in ((0, "0"), (119, "unknown")):
        one = toy.save(tmp_path / "one.npz", images[row : row + 1])
        assert sfda_engine.predict(result.folder, one).labels == [expected]


def test_a_black_box_run_starts_from_the_given_outputs(run, stripes, tmp_path):
    target, table = stripes / "target.npz", tmp_path / "outputs.csv"
    sfda_engine.predict(stripes / "model", target, out=table, probabilities=True)
    result = run(checkpoint=None, source_predictions=table, backbone="lenet-bn", image_size=16)
    assert result.accuracy_before == sfda_engine.evaluate(stripes / "model", target).accuracy
    assert result.accuracy_after == sfda_engine.evaluate(result.folder, target).accuracy


def test_shots_are_trained_on_and_left_out_of_the_score(run):
    result = run(shots=2)
    assert "labeled" in history(result)[0]["losses"]
    assert result.change["images"] == 96 - 2 * 3

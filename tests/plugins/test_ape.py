"""Expected values are the specification's own."""

import torch
from torch.nn import functional as F

import sfda_engine
from helpers import close, logits_of
from sfda_engine import Stage
from sfda_engine.functional import entropy
from sfda_plugins.ape import MANIFEST, maths


def classify(embedding):
    return F.normalize(embedding) / 0.05


def test_the_cosine_classifier(run, stripes):
    brief = {"source.epochs": 1, "adapt.steps_per_epoch": 1}
    options = {"source": stripes / "source.npz", "backbone": "lenet", "shots": 1, "set": brief}
    result = run(plugin="ape", checkpoint=None, **options)
    classifier = sfda_engine.load_model(result.folder).networks[0].classifier
    classifier[-1].weight.data = torch.eye(2)
    logits = classifier(torch.tensor([[3.0, 4]]))
    close(logits, [[12, 16]])
    close(logits.softmax(dim=1), [[0.017986, 0.982014]])
    close(entropy(logits.softmax(dim=1)), [0.090075])


def test_the_perturbation_points_towards_higher_entropy():
    offset = maths.perturbation(classify, torch.tensor([[3.0, 4]]), probe_radius=0, radius=1)
    close(offset, [[0.8, -0.6]], 1e-3)
    assert not offset.requires_grad


def test_the_radius_follows_the_input_size():
    close(maths.scaled_radius(25, (1, 28, 28)), 1.80, 5e-3)


def test_attraction():
    right, up = torch.eye(2)[:, None]
    close(maths.attraction_loss(right, up), 1.804961)
    close(maths.attraction_loss(torch.eye(2), torch.cat([right, -right])), 0.451240)
    close(maths.attraction_loss(torch.eye(2), torch.eye(2)), 0)


def test_exploration():
    logits = logits_of([0.95, 0.05], [0.6, 0.4], [0.1, 0.9])
    loss, confident = maths.exploration_loss(logits, 0.5)
    assert confident.tolist() == [True, False, True]
    close(loss, 0.078327)
    close(maths.exploration_loss(logits, 0.01)[0], 0)


def test_both_perturbation_losses():
    close(maths.divergence(logits_of([0.8, 0.2]), logits_of([0.6, 0.4])), 0.091516)
    clean = torch.tensor([[3.0, 4]])
    close(maths.divergence(clean, torch.tensor([[0.8, 0.6]])) / 2, 0.081074)
    close(maths.divergence(clean, torch.tensor([[0.6, 0.8]])) / 2, 0.034862)


def test_the_papers_schedule_ignores_the_runs_length():
    stage = Stage(
        name="any", epochs=1, decay_steps=MANIFEST.presets["office31"]["adapt.decay_steps"]
    )
    close([stage.rate_factor(step, 70_000) for step in (10_000, 50_000)], [0.594604, 0.260847])

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from helpers import close
from sfda_engine import functional as f

CLASSES = 10


def clusters(present, each=40, noise=1.3, bias=0.0):
    """Features in clean clusters, logits that are often wrong, and the true labels."""
    generator = torch.Generator().manual_seed(0)
    truth = torch.arange(present).repeat(each)[torch.randperm(present * each, generator=generator)]
    centres = torch.randn(CLASSES, 32, generator=generator)
    features = centres[truth] + 0.3 * torch.randn(len(truth), 32, generator=generator)
    logits = 3 * F.one_hot(truth, CLASSES) + noise * torch.randn(
        len(truth), CLASSES, generator=generator
    )
    logits[:, 0] += bias
    return features, logits, truth


def share_right(probabilities, truth):
    return (probabilities.argmax(dim=1) == truth).float().mean()


@pytest.mark.parametrize("present", [CLASSES, 4])
def test_propagation_mends_errors_and_invents_no_missing_class(present):
    features, logits, truth = clusters(present)
    assert share_right(logits, truth) < 0.85
    smooth = f.propagated(f.graph_embedding(features), logits.softmax(dim=1))
    assert share_right(smooth, truth) > 0.97
    close(smooth.sum(dim=1), torch.ones(len(truth)))


def test_copies_and_near_copies_are_one_row_among_neighbours():
    generator = torch.Generator().manual_seed(0)
    scenes = torch.randn(60, 32, generator=generator)
    frames = scenes.repeat(4, 1) + 0.01 * torch.randn(240, 32, generator=generator)
    assert f.first_duplicates(f.graph_embedding(frames)).tolist() == 4 * list(range(60))
    rows, neighbours = f.distinct_neighbours(frames)
    assert (rows.tolist(), neighbours.shape) == (list(range(60)), (60, 5))


@given(st.integers(0, 10_000), st.floats(0.3, 0.95))
def test_a_temperature_reaches_the_confidence_asked_for(seed, confidence):
    logits = 5 * torch.randn(40, 4, generator=torch.Generator().manual_seed(seed))
    scaled = f.inverse_temperature(logits, confidence) * logits
    close(scaled.softmax(dim=1).amax(dim=1).mean(), confidence, 1e-3)


def test_a_gain_in_information_does_not_depend_on_the_temperature():
    before, after = clusters(CLASSES, bias=4)[1], clusters(CLASSES)[1]
    was, now = f.information_before_and_after(before, after)
    assert now > was + 0.1
    close(f.information_before_and_after(20 * before, 20 * after), [was, now], 1e-3)


def test_a_class_vanishes_if_it_empties_and_not_if_a_pile_is_spread():
    even = torch.arange(100) % 5
    piled = torch.where(torch.arange(100) < 90, 0, even)
    assert f.vanished_classes(even, even.clamp_max(3), 5).tolist() == [False] * 4 + [True]
    assert not f.vanished_classes(piled, even, 5).any()


def test_identical_features_give_finite_labels():
    smooth = f.propagated(f.graph_embedding(torch.ones(9, 4)), torch.full((9, 3), 1 / 3))
    assert smooth.isfinite().all()


@given(st.integers(0, 10_000))
def test_rebalancing_runs_from_no_change_to_the_prior(seed):
    p = torch.randn(30, 3, generator=torch.Generator().manual_seed(seed)).softmax(dim=1)
    prior = torch.tensor([0.6, 0.3, 0.1])
    close(f.rebalanced(p, prior, 0), p)
    close(f.rebalanced(p, prior, 1).mean(dim=0), prior, 1e-3)


def test_a_shift_that_favours_one_class_leaves_the_prior_even():
    features, logits, _ = clusters(CLASSES, bias=4)
    assert f.evenness(f.class_shares(logits.argmax(dim=1), CLASSES)) < 0.5
    close(f.estimated_prior(features, logits), [0.1] * CLASSES)


def test_missing_classes_get_next_to_no_share():
    features, logits, _ = clusters(4, noise=0.8)
    close(f.estimated_prior(features, logits), [0.25] * 4 + [0] * 6, 0.02)


def test_one_class_is_told_from_a_shift():
    assert f.is_narrow(clusters(1, noise=0.5)[1])
    assert not f.is_narrow(clusters(CLASSES, noise=0.5, bias=4)[1])

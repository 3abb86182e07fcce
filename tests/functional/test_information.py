import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from helpers import close
from sfda_engine import functional as f

seeds = st.integers(0, 10_000)


def softmax_rows(seed, rows=12, classes=5, scale=3):
    generator = torch.Generator().manual_seed(seed)
    return (scale * torch.randn(rows, classes, generator=generator)).softmax(dim=1)


def test_shots_worked_example():
    p = torch.tensor([[0.9, 0.1], [0.2, 0.8]])
    close(f.entropy(p).mean(), 0.412723)
    close(f.diversity_loss(p), -0.688119)


@pytest.mark.parametrize(
    ("logits", "expected"),
    [
        (200 * torch.eye(3), -math.log(3)),
        (200 * torch.eye(3)[[0, 0, 0]], 0),
        (torch.zeros(3, 3), 0),
    ],
    ids=["varied", "collapsed", "undecided"],
)
def test_only_confident_and_varied_predictions_score_well(logits, expected):
    logits = logits.clone().requires_grad_()
    loss = f.information_maximization(logits.softmax(dim=1))
    loss.backward()
    close(loss, expected, 1e-4)
    assert logits.grad.isfinite().all()


@given(seeds)
def test_an_even_prior_is_the_plain_diversity_term(seed):
    p = softmax_rows(seed)
    close(f.diversity_loss(p, torch.full((5,), 0.2)), f.diversity_loss(p))


@given(seeds)
def test_diversity_is_lowest_at_the_prior(seed):
    prior, other = softmax_rows(seed, rows=2, scale=1)
    assert f.diversity_loss(prior[None], prior) <= f.diversity_loss(other[None], prior) + 1e-4


@given(seeds)
def test_the_unknown_threshold_is_the_best_two_means_split(seed):
    p = softmax_rows(seed)
    values = f.entropy(p).double()

    def scatter(cut):
        return sum(
            ((x - x.mean()) ** 2).sum() for x in (values[values <= cut], values[values > cut])
        )

    close(scatter(f.unknown_threshold(p)), min(map(scatter, values.sort().values[:-1])), 1e-9)


def test_equal_entropies_are_all_known():
    p = torch.full((4, 3), 1 / 3)
    assert (f.entropy(p) <= f.unknown_threshold(p)).all()


def test_evenness_counts_effective_classes():
    close(f.evenness(torch.tensor([0.5, 0.5, 0, 0])), 0.5)
    close(f.sureness(torch.tensor([[0.25] * 4, [1.0, 0, 0, 0]])), 0.5)

"""Expected values are the specification's own."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from helpers import changed, close, history, logits_of, weights
from sfda_engine import PseudoLabels
from sfda_engine.functional import information_maximization
from sfda_plugins.dipe import maths

SOURCE = torch.tensor([0.5, -0.4, 0.3, 0.05, -0.2, 0.01])
WEIGHT = torch.tensor([0.6, -0.5, -0.3, 0.05, -0.1, 0])


def test_the_invariant_share_climbs():
    shares = [maths.invariant_share(progress, 0.6) for progress in (0, 0.1, 0.25, 0.5, 1)]
    close(shares, [0.4, 0.677270, 0.908970, 0.991969, 0.999946])


def test_the_partition_and_two_updates():
    scores = maths.score(SOURCE, WEIGHT, torch.empty(6))
    close(scores, [1.1, 0.9, 0, 0.1, 0.3, 0.01])
    active = scores >= maths.threshold(scores, 0.5)
    assert active.nonzero()[:, 0].tolist() == [0, 1, 4]

    weight, velocity = WEIGHT.clone(), torch.zeros(6)

    def update():
        gradient = torch.tensor([0.1, -0.2, 0.3, 0.4, -0.5, 0.6])
        maths.update(
            [weight], [gradient], [velocity], [active], rate=0.1, momentum=0.9, weight_decay=0.01
        )

    update()
    close(weight, [0.57986, -0.46105, -0.299, 0.049, -0.00481, 0])
    close(velocity, [0.106, -0.205, 0, 0, -0.501, 0])
    update()
    close(weight, [0.551172, -0.405569, -0.298, 0.048, 0.130780, 0])


@given(
    st.integers(0, 10_000), st.sampled_from([1, 7, 500, 300_000]), st.floats(0, 1), st.booleans()
)
def test_the_threshold_is_exactly_the_kth_largest(seed, size, share, tied):
    scores = torch.rand(size, generator=torch.Generator().manual_seed(seed))
    scores = (scores * 3).round() if tied else scores
    k = max(1, math.floor(share * size))
    assert maths.threshold(scores, share) == scores.kthvalue(size - k + 1).values


def test_neighbours_correct_labels():
    angles = torch.tensor([0.0, 10, 20, 30, 40, 90, 100, 110, 120, 130]).deg2rad()
    features = torch.stack([angles.cos(), angles.sin()], dim=1)
    labels = torch.tensor([0, 0, 1, 0, 0, 1, 1, 1, 0, 1])
    assert maths.corrected_labels(features, labels, 4).tolist() == [0] * 5 + [1] * 5
    assert maths.corrected_labels(features, labels, 0).equal(labels)


def test_the_loss():
    first, second = logits_of([0.9, 0.1], [0.2, 0.8]), logits_of([0.7, 0.3], [0.4, 0.6])
    terms = [information_maximization(each.exp()) for each in (first, second)]
    terms.append(PseudoLabels(torch.eye(2), torch.ones(2)).cross_entropy(first))
    close(torch.stack(terms), [-0.275396, -0.046201, 0.164252])
    close(terms[0] + 0.3 * terms[1] + 0.3 * terms[2], -0.239981)


def test_with_its_own_ideas_off_it_is_shot(run, no_guard):
    off = {"dipe.passive_share": 0, "dipe.second_classifier_weight": 0, "dipe.neighbours": 0}
    torch.testing.assert_close(weights(run(plugin="dipe", set=off)), weights(run(plugin="shot")))


def test_its_partition_and_update_go_with_shots_loss(run, no_guard):
    composed = run(plugin=["shot", "dipe:partition,update"])
    assert set(history(composed)[0]["losses"]) == {"entropy", "diversity", "pseudo_label"}
    assert changed(weights(composed), weights(run(plugin="shot")))


@pytest.mark.parametrize(("threshold", "alike"), [("global", False), ("per_tensor", True)])
def test_only_weights_are_ranked_and_their_shares_logged(run, threshold, alike):
    line = history(run(plugin="dipe", epochs=1, batch_size=96, set={"dipe.threshold": threshold}))[
        0
    ]
    shares = {key.split("/")[1]: value for key, value in line.items() if "/" in key}
    assert set(shares) == {
        *("backbone.0.0.weight", "backbone.1.0.weight", "neck.0.weight"),
        "second_classifier.0.parametrizations.weight.original1",
    }
    assert all(abs(share - 0.5) < 0.01 for share in shares.values()) == alike

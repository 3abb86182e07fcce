import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from helpers import close
from sfda_engine import functional as f
from sfda_engine.functional import neighbours

FEATURES = torch.tensor([[2.0, 0], [3, 1], [0, 2], [1, 3]])
P = torch.tensor([[0.8, 0.1, 0.1], [0.4, 0.5, 0.1], [0.1, 0.8, 0.1], [0.1, 0.7, 0.2]])


def test_shots_worked_example():
    close(f.centroids(f.with_bias_unit(FEATURES), P)[0], [0.791076, 0.214643, 0.395177])
    assert f.centroid_labels(FEATURES, P).tolist() == [0, 0, 1, 1]


def test_labels_stay_when_no_class_is_eligible():
    assert f.centroid_labels(FEATURES, P, min_class_size=10).tolist() == [0, 1, 1, 1]


def test_a_labelled_anchor_brings_its_class_back():
    anchor = FEATURES[3:], torch.tensor([2])
    assert f.centroid_labels(FEATURES, P, anchors=anchor).tolist()[3] == 2


@given(st.integers(0, 10_000), st.integers(2, 30), st.integers(1, 6))
def test_blocked_search_equals_a_stable_sort_even_with_ties(seed, rows, count):
    # Axis vectors tie exactly.
    features = torch.eye(4)[
        torch.randint(4, (rows,), generator=torch.Generator().manual_seed(seed))
    ]
    similarity = (features @ features.T).fill_diagonal_(-torch.inf)
    expected = similarity.argsort(dim=1, descending=True, stable=True)[:, : min(count, rows - 1)]
    assert f.nearest_neighbours(features, count).equal(expected)


def test_small_blocks_find_the_same_neighbours(monkeypatch):
    features = torch.randn(50, 8, generator=torch.Generator().manual_seed(0))
    units = F.normalize(features)
    expected = (units @ units.T).fill_diagonal_(-2).topk(3).indices
    monkeypatch.setattr(neighbours, "_SIMILARITIES_PER_BLOCK", 150)
    assert f.nearest_neighbours(features, 3).equal(expected)

"""Expected values are the specification's own."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from helpers import close, history, logits_of
from sfda_plugins.dwl import maths


def moments(features, labels):
    found = maths.Moments(2, 2)
    for row, label in zip(features, labels, strict=True):
        found.add(torch.tensor([row]), torch.tensor([label]))
    return found


def test_sample_weighting():
    close(maths.sample_factors(300, 100), [0.666667, 2])


def test_discrepancy():
    main, first, second = (logits_of(row) for row in ([0.7, 0.3], [0.6, 0.4], [0.2, 0.8]))
    gaps = [maths.gap(first, second), maths.gap(main, first), maths.gap(main, second)]
    close(torch.stack(gaps), [0.4, 0.1, 0.5])
    close(maths.discrepancy_loss(main, first, second), 1)


def test_the_adversarial_losses():
    source, target = torch.tensor([[0.8], [0.6]]).logit(), torch.tensor([[0.3], [0.1]]).logit()
    close(maths.domain_loss(source, target), 0.598002)
    close(maths.domain_loss(target, source), 3.016143)
    close(maths.reference_domain_loss(source, target), 1.034647)


def test_misalignment():
    close(
        maths.misalignment(moments([[0, 0], [2, 2]], [0, 1]), moments([[1, 3], [3, 3]], [0, 0])), 5
    )


def test_discriminability():
    found = moments([[0, 0], [2, 1], [1, 2], [4, 1], [6, 2], [5, 3]], [0, 0, 0, 1, 1, 1])
    within, between = found.scatters()
    close(within, [[4, 2], [2, 4]])
    close(between, [[24, 6], [6, 1.5]])
    close(found.discriminability(), 3.245590)
    assert moments([[0, 0], [2, 1]], [1, 1]).discriminability() == 0


def test_tau_and_its_guards():
    m, j = [4, 2, 3, 5, 1], [1, 3, 2.5, 2, 2]
    close([maths.balance(m[:n], j[:n]) for n in range(1, 6)], [0.5, 0.5, 0.666667, 0.666667, 0])


@given(st.lists(st.tuples(st.floats(0, 1e6), st.floats(0, 1e6)), min_size=1, max_size=8))
def test_tau_lies_between_zero_and_one(measured):
    assert 0 <= maths.balance(*map(list, zip(*measured, strict=True))) <= 1


def test_self_training():
    close(maths.self_training_loss(logits_of([0.9, 0.1], [0.2, 0.8])), 0.205992)


def test_tau_is_logged_every_epoch_from_what_was_measured(bench):
    made = bench("dwl", **{"adapt.epochs": 4})
    made.run()
    lines = history(made.last)
    m, j = ([line[name] for line in lines] for name in ("misalignment", "discriminability"))
    assert [line["tau"] for line in lines] == [maths.balance(m[:n], j[:n]) for n in range(1, 5)]

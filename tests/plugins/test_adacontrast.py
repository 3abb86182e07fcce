import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from helpers import changed, close, weights
from sfda_engine.functional import random_zoom
from sfda_engine.testing import check_plugin
from sfda_plugins.adacontrast import maths

SPM = {"adacontrast.patch_mixing": 0.8, "adacontrast.confidence_weights": True}


def test_a_key_of_the_same_class_is_no_negative():
    query, others = torch.tensor([[1.0, 0]]), torch.tensor([[1.0, 0], [0, 1]])
    loss = maths.contrastive_loss(query, query, others, torch.tensor([[True, False]]), 0.5)
    close(loss, math.log(1 + math.exp(-2)))


def test_a_weight_is_confidence_times_margin_and_favours_the_widest():
    votes = torch.tensor([[0.8, 0.2, 0], [0.2, 0.5, 0.3], [0.5, 0.5, 0]])
    close(maths.confidence_weights(votes), [0.48 * math.e, 0.1 * math.exp(1 / 3), 0])


@given(st.integers(1, 20), st.integers(1, 20), st.floats(0, 1))
def test_patches_mix_only_within_their_own_image(height, width, progress):
    images = torch.rand(3, 2, height, width) + torch.arange(6).view(3, 2, 1, 1)
    mixed = maths.patch_mixed(images, 1, progress)
    assert (mixed.amin((2, 3)) >= images.amin((2, 3)) - 1e-5).all()
    assert (mixed.amax((2, 3)) <= images.amax((2, 3)) + 1e-5).all()
    assert maths.patch_mixed(images, 0, progress).equal(images)


@pytest.mark.parametrize(("progress", "kept"), [(0, 0.8), (1, 0.5)])
def test_a_patch_keeps_less_of_itself_as_training_goes_on(progress, kept):
    images = torch.randn(200, 1, 16, 16)
    mixed = torch.stack([maths.patch_mixed(images, 1, progress) for _ in range(10)])
    # A patch is sometimes paired with itself.
    assert kept < (mixed * images).mean() / images.square().mean() < kept + 0.1


def test_each_of_spms_settings_takes_effect_and_keeps_the_rules(run, no_guard):
    plain = weights(run(plugin="adacontrast"))
    for key, value in SPM.items():
        assert changed(plain, weights(run(plugin="adacontrast", set={key: value})))
    check_plugin("adacontrast", settings=SPM)


@pytest.mark.parametrize("smallest", [0.25, 0.64, 1])
def test_a_zoom_shows_a_part_within_the_image_and_no_smaller_than_asked(smallest):
    ramp = torch.linspace(0, 1, 100).expand(500, 1, 100, 100)
    widths = random_zoom(ramp, smallest).diff().sum(dim=3)
    assert widths.min() == pytest.approx(smallest**0.5, abs=0.02)
    assert widths.max() == pytest.approx(1, abs=0.02)

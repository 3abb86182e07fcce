import pytest
import timm
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from torch.nn import functional as F

from helpers import close
from sfda_engine.model import kernels


def test_dropout_drops_its_share_and_keeps_the_mean():
    torch.manual_seed(0)
    layer, ones = kernels.Dropout(0.2), torch.ones(100_000)
    close(layer(ones).unique(), [0, 1.25])
    close(layer(ones).mean(), 1, 0.01)
    assert layer.eval()(ones).equal(ones)


def pairs(low, high):
    return st.tuples(*2 * [st.integers(low, high)])


@given(pairs(1, 4), pairs(1, 4), pairs(1, 5), pairs(0, 2), st.booleans(), st.sampled_from([1, 2]))
def test_any_convolution_keeps_its_values_and_gradients(size, kernel, stride, pad, bias, groups):
    assume(all(s + 2 * p >= k for s, p, k in zip(size, pad, kernel, strict=True)))
    torch.manual_seed(0)
    layer = torch.nn.Conv2d(4, 6, kernel, stride, pad, bias=bias, groups=groups)
    planes = torch.randn(3, 4, *size, requires_grad=True)
    with kernels.fast_float32(32):
        fast = layer(planes)
    found, expected = (
        [made, *torch.autograd.grad(made.square().sum(), [planes, *layer.parameters()])]
        for made in (fast, layer(planes))
    )
    torch.testing.assert_close(found, expected)


def test_a_resnets_last_stage_at_32_px_runs_as_linear_layers():
    stage, planes = (
        timm.create_model("resnet18").layer4.double(),
        torch.randn(8, 256, 2, 2).double(),
    )
    with torch.profiler.profile() as seen, kernels.fast_float32(32):
        fast = stage(planes)
    torch.testing.assert_close(fast, stage(planes))
    assert "aten::conv2d" not in {event.key for event in seen.key_averages()}


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_a_transformer_gives_the_same_through_onednn(monkeypatch):
    monkeypatch.setattr(kernels, "_mkl_is_slow", lambda: True)
    model, images = timm.create_model("test_vit").eval(), torch.randn(24, 3, 160, 160)
    with torch.no_grad():
        with torch.profiler.profile() as seen, kernels.fast_float32(160):
            fast = model(images)
        torch.testing.assert_close(fast, model(images), atol=1e-5, rtol=1e-4)
    assert "aten::mkldnn_linear" in {event.key for event in seen.key_averages()}


@pytest.mark.parametrize("bias", [torch.arange(1024.0)[::2], torch.tensor(1.0), torch.ones(1, 512)])
def test_an_unusual_bias_is_added_as_it_is(monkeypatch, bias):
    monkeypatch.setattr(kernels, "_mkl_is_slow", lambda: True)
    inputs, weight = torch.randn(256, 512), torch.randn(512, 512)
    with torch.no_grad(), kernels.fast_float32(224):
        found = F.linear(inputs, weight, bias)
    close(found, inputs @ weight.T + bias, 1e-3)

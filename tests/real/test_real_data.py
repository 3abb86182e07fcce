"""Short runs on public data. The bounds lie well below the measured figures."""

import pytest

import sfda_engine

QUIET = {"quiet": True, "report": False}


@pytest.fixture(scope="module")
def usps_model(data, tmp_path_factory):
    out = tmp_path_factory.mktemp("usps") / "model"
    sfda_engine.train_source(
        data / "digits/usps_train.npz", backbone="lenet", epochs=10, out=out, **QUIET
    )
    return out


@pytest.fixture(scope="module")
def dslr_model(data, pretrained, tmp_path_factory):
    out = tmp_path_factory.mktemp("dslr") / "model"
    options = {"backbone": pretrained("resnet18.tv_in1k"), "image_size": 128, "depth": "head"}
    sfda_engine.train_source(data / "office31/dslr", out=out, **options, **QUIET)
    return out


@pytest.mark.parametrize("plugin", ["auto", "shot", "dipe"])
def test_usps_to_mnist(data, usps_model, tmp_path, plugin):
    target = data / "digits/mnist_test.npz"
    result = sfda_engine.adapt(
        usps_model,
        target,
        plugin=plugin,
        set={f"{'deepen' if plugin == 'auto' else 'adapt'}.epochs": 4},
        out=tmp_path,
        **QUIET,
    )
    assert (result.verdict, result.accuracy_before < 85, result.accuracy_after > 92) == (
        "adapted",
        True,
        True,
    )


@pytest.mark.parametrize("plugin", ["shot", "self-training", "nrc"])
def test_a_rate_100_times_too_high_costs_at_most_a_point(data, usps_model, tmp_path, plugin):
    target = data / "digits/usps_test.npz"
    result = sfda_engine.adapt(
        usps_model, target, plugin=plugin, learning_rate=1, epochs=4, out=tmp_path, **QUIET
    )
    assert result.verdict != "adapted"
    assert "learning rate" in result.reason
    assert result.accuracy_after >= result.accuracy_before - 1


@pytest.mark.parametrize(("name", "gain"), [("amazon_first10.txt", 2), ("webcam_longtail.txt", -1)])
def test_auto_where_classes_are_missing_or_rare(data, dslr_model, tmp_path, name, gain):
    result = sfda_engine.adapt(
        dslr_model, data / "office31" / name, depth="head", out=tmp_path, **QUIET
    )
    assert result.accuracy_after > result.accuracy_before + gain

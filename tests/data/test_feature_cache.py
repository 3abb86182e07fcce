import os

import pytest
import torch
from PIL import Image

from helpers import flip_a_byte, image_tree
from sfda_engine import load_model
from sfda_engine.data import feature_cache
from sfda_engine.data.image_cache import Encoder, ImageCache
from sfda_engine.data.sources import open_images
from sfda_engine.hooks.preprocessing import Preprocessing
from sfda_engine.model.runtime import Runtime
from sfda_engine.progress import Reporter


@pytest.mark.parametrize("change", [None, "file", "preprocessing", "weight", "statistics"])
def test_the_key_covers_files_preprocessing_weights_and_statistics(stripes, tmp_path, change):
    model, folder = load_model(stripes / "model"), image_tree(tmp_path)
    network, preprocessing = model.networks[0], model.preprocessing

    def bank_and_encoder():
        encoder = Runtime.choose("cpu", "float32", preprocessing).encoder(network)
        return ImageCache(open_images(folder), preprocessing, Reporter(quiet=True)), encoder

    first = ImageCache.features(*bank_and_encoder())
    if change == "file":
        Image.new("L", (16, 16)).save(folder / "down/001.png")
    elif change == "preprocessing":
        preprocessing = preprocessing.model_copy(update={"mean": (0.4,)})
    elif change:
        norm = network.backbone[0][1]
        (norm.weight if change == "weight" else norm.running_mean).data += 0.1
    assert ImageCache.not_encoded(*bank_and_encoder()) == {None: 0, "file": 1}.get(change, 24)
    assert ImageCache.features(*bank_and_encoder()).equal(first) == (change is None)


def encoded(folder):
    """A folder's features, and how many images had to be computed."""
    computed = []

    def encode(pixels):
        computed.extend(pixels)
        return pixels.flatten(1).float()

    preprocessing = Preprocessing(image_size=16, mean=(0,), std=(1,))
    cache = ImageCache(open_images(folder), preprocessing, Reporter(quiet=True))
    features = cache.features(Encoder("flatten", encode))
    assert features.equal(cache.pixels().take(torch.arange(len(features))).flatten(1).float())
    return len(computed)


def test_only_new_files_are_computed(tmp_path):
    assert encoded(image_tree(tmp_path / "week 1")) == 24
    image_tree(tmp_path / "week 0", 6, seed=1)
    assert [encoded(tmp_path), encoded(tmp_path), encoded(tmp_path / "week 0")] == [6, 0, 0]


@pytest.mark.parametrize("place", [20, -30, -40_000])
def test_damaged_bytes_are_recomputed(monkeypatch, tmp_path, place):
    monkeypatch.setenv("SFDA_CACHE", str(tmp_path / "cache"))
    encoded(folder := image_tree(tmp_path / "images"))
    flip_a_byte(next((tmp_path / "cache").iterdir()), place)
    assert [encoded(folder), encoded(folder)] == [24, 0]


def test_the_least_recently_used_go_first(monkeypatch, tmp_path):
    monkeypatch.setenv("SFDA_CACHE", str(tmp_path))
    monkeypatch.setattr(feature_cache, "CAP_BYTES", 4 * 4400)
    stamps = torch.arange(10)
    for age, key in enumerate("abcde"):
        feature_cache.save(key, stamps, {"features": torch.zeros(10, 100)})
        os.utime(max(tmp_path.iterdir(), key=os.path.getmtime), (age, age))
    assert [feature_cache.count(key, stamps) for key in "abcde"] == [0, 10, 10, 10, 10]

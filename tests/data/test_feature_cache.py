import os

import pytest
import torch
from PIL import Image

from helpers import image_tree
from sfda_engine import load_model
from sfda_engine.data import feature_cache
from sfda_engine.data.bank import Bank
from sfda_engine.data.sources import open_images
from sfda_engine.model.runtime import Runtime
from sfda_engine.progress import Reporter


@pytest.mark.parametrize("change", [None, "file", "preprocessing", "weight", "statistics"])
def test_the_key_covers_files_preprocessing_weights_and_statistics(stripes, tmp_path, change):
    model, folder = load_model(stripes / "model"), image_tree(tmp_path)
    network, preprocessing = model.networks[0], model.preprocessing

    def bank_and_encoder():
        encoder = Runtime.choose("cpu", "float32", preprocessing).encoder(network)
        return Bank(open_images(folder), preprocessing, Reporter(quiet=True)), encoder

    first = Bank.features(*bank_and_encoder())
    if change == "file":
        Image.new("L", (16, 16)).save(folder / "down/001.png")
    elif change == "preprocessing":
        preprocessing = preprocessing.model_copy(update={"mean": (0.4,)})
    elif change:
        norm = network.backbone[0][1]
        (norm.weight if change == "weight" else norm.running_mean).data += 0.1
    assert Bank.has_features(*bank_and_encoder()) == (change is None)
    assert Bank.features(*bank_and_encoder()).equal(first) == (change is None)


def test_the_least_recently_used_go_first_and_damage_is_a_miss(monkeypatch, tmp_path):
    monkeypatch.setenv("SFDA_CACHE", str(tmp_path))
    monkeypatch.setattr(feature_cache, "CAP_BYTES", 4 * 4400)
    entry = feature_cache.Entry(
        torch.zeros(10, 100), torch.zeros(10, dtype=torch.long), torch.zeros(10), {}
    )
    for age, key in enumerate("abcde"):
        feature_cache.save((key,), entry)
        os.utime(max(tmp_path.iterdir(), key=os.path.getmtime), (age, age))
    assert [feature_cache.holds((key,)) for key in "abcde"] == [False, True, True, True, True]
    for path in tmp_path.iterdir():
        path.write_bytes(b"damaged")
    assert feature_cache.load(("e",)) is None

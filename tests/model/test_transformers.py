"""Transformers' classifiers and encoders, built small from their configs."""

import csv

import pytest
import torch
import transformers as hf
from PIL import Image

import sfda_engine
from helpers import NAMES, close, image_tree, responsive, shaken
from sfda_engine import InputError
from sfda_engine.hooks.preprocessing import Preprocessing
from sfda_engine.model.guides import load_guide
from sfda_engine.model.runtime import Runtime

LABELS = {"id2label": dict(enumerate(NAMES))}
SMALL = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
SMALL |= {"intermediate_size": 16, "image_size": 32, "patch_size": 8}
STAGES = {"hidden_sizes": [8, 8, 16, 16], "depths": [1, 1, 1, 1]}
SQUARE, CENTRE = {"height": 32, "width": 32}, {"shortest_edge": 40}
CLASSIFIERS = {
    "resnet": lambda: (
        hf.ResNetConfig(**STAGES, **LABELS),
        hf.ConvNextImageProcessor(size={"shortest_edge": 32}),
    ),
    "vit": lambda: (hf.ViTConfig(**SMALL, **LABELS), hf.ViTImageProcessor(size=SQUARE)),
    "deit": lambda: (
        hf.DeiTConfig(**SMALL, **LABELS),
        hf.DeiTImageProcessor(size={"height": 40, "width": 40}, crop_size=SQUARE),
    ),
    "mobilevit": lambda: (
        hf.MobileViTV2Config(width_multiplier=0.25, **LABELS),
        hf.MobileViTImageProcessor(
            size={"shortest_edge": 72}, crop_size={"height": 64, "width": 64}
        ),
    ),
    "swin": lambda: (
        hf.SwinConfig(
            image_size=32, embed_dim=8, depths=[1, 1], num_heads=[1, 2], window_size=2, **LABELS
        ),
        hf.BitImageProcessor(size=CENTRE, crop_size=SQUARE),
    ),
}


@pytest.fixture
def target(tmp_path):
    for path in image_tree(tmp_path / "t").rglob("*.png"):
        grey = Image.open(path).resize((70, 50))
        Image.merge("RGB", [grey, grey.rotate(180), grey.point(lambda x: x // 2)]).save(path)
    return tmp_path / "t"


def saved(folder, kind):
    config, processor = CLASSIFIERS[kind]()
    model = getattr(hf, type(config).__name__.replace("Config", "ForImageClassification"))(config)
    responsive(shaken(model), 64 if kind == "mobilevit" else 32)
    if kind == "mobilevit":  # Its fresh features are tiny.
        model.classifier.weight.data *= 100
    model.save_pretrained(folder), processor.save_pretrained(folder)
    return model


@torch.no_grad()
def served(folder, files):
    model = hf.AutoModelForImageClassification.from_pretrained(folder)
    # Pillow's, as the engine's is. The default, torchvision's, differs by up to a grey level.
    processor = hf.AutoImageProcessor.from_pretrained(folder, use_fast=False)
    inputs = processor([*map(Image.open, files)], return_tensors="pt")
    return model(**inputs).logits.softmax(1), model.config.id2label


@pytest.mark.parametrize("kind", CLASSIFIERS)
def test_a_folder_gives_its_outputs_adapts_and_leaves_as_one(run, no_guard, tmp_path, target, kind):
    saved(tmp_path / "in", kind)
    before = sfda_engine.predict(tmp_path / "in", target, probabilities=True, quiet=True)
    files = [target / name for name in before.paths]
    close(before.probabilities, served(tmp_path / "in", files)[0], 1e-4)

    depth = 2 if kind == "vit" else "all"
    result = run(checkpoint=tmp_path / "in", target=target, depth=depth, learning_rate=0.05)
    sfda_engine.export(result.folder, format="state-dict", out=tmp_path / "out", force=True)
    probabilities, names = served(tmp_path / "out", files)
    assert not probabilities.allclose(before.probabilities, atol=1e-4)
    rows = list(csv.DictReader((result.folder / "predictions.csv").read_text().splitlines()))
    close(probabilities.amax(1), [float(row["confidence"]) for row in rows], 1e-4)
    assert names == LABELS["id2label"]


def test_a_module_needs_no_wrapper_and_keeps_its_dtype(run, no_guard, tmp_path, target):
    saved(tmp_path / "in", "vit")
    model = hf.AutoModelForImageClassification.from_pretrained(
        tmp_path / "in", dtype=torch.bfloat16
    )
    result = run(checkpoint=model, target=target, depth="head")
    model.load_state_dict(result.state_dict())
    assert sfda_engine.load_model(result.folder).preprocessing.mean == (0.5, 0.5, 0.5)
    sfda_engine.export(result.folder, format="state-dict", out=tmp_path / "out", force=True)
    assert (
        hf.AutoModelForImageClassification.from_pretrained(tmp_path / "out").dtype == torch.bfloat16
    )


def test_what_is_no_trained_classifier_is_refused(run, tmp_path):
    hf.ViTModel(hf.ViTConfig(**SMALL)).save_pretrained(tmp_path / "encoder")
    with pytest.raises(InputError, match="no trained image classifier"):
        run(checkpoint=tmp_path / "encoder")
    hf.BertConfig().save_pretrained(tmp_path / "text")
    with pytest.raises(InputError, match="not an image classifier"):
        run(checkpoint=tmp_path / "text")


def before_classifier(model, images):
    model.classifier = torch.nn.Identity()
    return model(images).logits


GUIDES = {
    "poolformer": (
        lambda: hf.PoolFormerForImageClassification(hf.PoolFormerConfig(**STAGES)),
        before_classifier,
    ),
    "beit": (lambda: hf.BeitModel(hf.BeitConfig(**SMALL)), lambda m, x: m(x).pooler_output),
    "ijepa": (
        lambda: hf.IJepaModel(hf.IJepaConfig(**SMALL)),
        lambda m, x: m(x).last_hidden_state.mean(1),
    ),
    "siglip": (
        lambda: hf.SiglipModel(hf.SiglipConfig(vision_config=SMALL, text_config=SMALL)),
        lambda m, x: m.vision_model(x).pooler_output,
    ),
    "mae": (
        lambda: hf.ViTMAEModel(hf.ViTMAEConfig(**SMALL)),
        lambda m, x: (setattr(m.config, "mask_ratio", 0.0), m(x).last_hidden_state[:, 0])[1],
    ),
}


@pytest.mark.parametrize("kind", GUIDES)
def test_a_guide_gives_its_own_pooled_features(tmp_path, kind):
    build, pooled = GUIDES[kind]
    model, images = shaken(build()), torch.randn(2, 3, 32, 32)
    model.save_pretrained(tmp_path), hf.ViTImageProcessor(size=SQUARE).save_pretrained(tmp_path)
    beside = Runtime.choose("cpu", "float32", Preprocessing(image_size=8, mean=(0,), std=(1,)))
    guide = load_guide(str(tmp_path), beside, "float32")
    close(guide.network.backbone(images), pooled(model, images).detach(), 1e-4)

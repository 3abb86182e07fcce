"""`auto` with a few labels, and with a guide that reads the class names."""

import json

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from helpers import changed, close, plugin_file, weights
from sfda_engine import InputError
from sfda_engine.data.descriptions import class_phrases
from sfda_engine.functional import name_evidence, trust_in_names
from sfda_engine.model import guides
from sfda_engine.testing import toy

SERVED = {"image_size": 8, "crop": 1, "mean": [0.5], "std": [0.5]}
CLASSES = ["red", "green", "blue", "yellow"]
COLOURS = np.array([[200, 60, 60], [60, 200, 60], [60, 60, 200], [200, 200, 60]])


def patches(count, seed):
    labels, random = np.arange(count) % 4, np.random.default_rng(seed)
    images = COLOURS[labels][:, None, None] + random.normal(0, 50, (count, 8, 8, 3))
    return images.clip(0, 255).astype(np.uint8), labels


def unit_colours():
    return F.normalize(torch.tensor(COLOURS / 127.5 - 1).float().repeat_interleave(64, 1))


@pytest.fixture
def adapt(run, tmp_path):
    """A model that takes most green for yellow, on colours that cluster well."""
    model = nn.Sequential(nn.Flatten(), nn.Linear(192, 192), nn.Linear(192, 4))
    with torch.no_grad():
        model[1].weight.copy_(torch.eye(192))
        model[1].bias.zero_()
        model[2].weight.copy_(unit_colours())
        model[2].bias.copy_(torch.tensor([0, -5.2, 0, 0]))
    target = toy.save(tmp_path / "target.npz", *patches(160, 0))
    given = {"checkpoint": model, "target": target, "classes": CLASSES, **SERVED}
    return lambda **options: run(**given | {"plugin": "auto", "epochs": None} | options)


def labelled(tmp_path, rows, seed=0, wrong=()):
    images, labels = (each[rows] for each in patches(160, seed))
    labels[list(wrong)] = (labels[list(wrong)] + 1) % 4
    return toy.save(tmp_path / "labelled.npz", images, labels)


@pytest.mark.parametrize("depth", [None, "head", 1, "all"])
@pytest.mark.parametrize("seed", [0, 1], ids=["inside", "outside"])
def test_a_few_labels_mend_a_class_at_every_depth_and_never_score(adapt, tmp_path, depth, seed):
    result = adapt(labeled_target=labelled(tmp_path, range(8), seed), depth=depth)
    assert (result.accuracy_before < 80, result.accuracy_after > 97) == (True, True)
    assert result.change["images"] == (160 if seed else 152)


@pytest.mark.parametrize(
    ("rows", "wrong"),
    [([1], ()), ([1, 5, 9, 13], ()), (range(16), (0, 2)), (range(150), ())],
    ids=["one", "of one class", "two wrong", "nearly all"],
)
def test_any_number_of_labels_of_any_classes_and_a_few_wrong(adapt, tmp_path, rows, wrong):
    assert adapt(labeled_target=labelled(tmp_path, rows, wrong=wrong)).accuracy_after > 95


def test_labels_overrule_the_model_and_the_guard_lets_them(adapt, tmp_path):
    images, labels = patches(160, 0)
    renamed = np.array([1, 2, 0, 3])[labels]
    target = toy.save(tmp_path / "renamed.npz", images, renamed)
    given = toy.save(tmp_path / "some.npz", images[:24], renamed[:24])
    result = adapt(target=target, labeled_target=given)
    assert (result.verdict, result.accuracy_after > 90) == ("adapted", True)


def test_with_labels_the_backbone_trains_if_a_head_cannot_learn_them(run, stripes, tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (96, 16, 16), np.uint8)
    target = toy.save(tmp_path / "noise.npz", noise, np.arange(96) % 3)
    result = run(plugin="auto", epochs=None, shots=8, target=target, guard="off")
    assert "a head alone cannot learn" in result.reason
    assert "0.backbone.0.0.weight" in changed(weights(result), weights(stripes / "model"))


@pytest.fixture
def reading_guide(monkeypatch):
    """It sees pixels, knows the four colours' names, and makes noise of any other phrase."""

    def read(phrases):
        known = [next((i for i, x in enumerate(CLASSES) if x in p), None) for p in phrases]
        noise = F.normalize(
            torch.randn(len(known), 192, generator=torch.Generator().manual_seed(1))
        )
        return 30 * torch.stack(
            [noise[n] if i is None else unit_colours()[i] for n, i in enumerate(known)]
        )

    monkeypatch.setattr(guides, "_from_transformers", lambda _: (nn.Flatten(), SERVED, read))
    return "some/guide"


def test_true_names_are_trusted_and_end_up_in_the_model(adapt, reading_guide):
    result = adapt(guide=reading_guide)
    assert "Trusted the guide's reading of the class names at 100%." in result.reason
    assert (result.accuracy_after > 97, result.guide_accuracy > 70) == (True, True)


@pytest.mark.parametrize("names", [["D0", "D1", "D2", "D3"], CLASSES[2:] + CLASSES[:2]])
def test_codes_and_shuffled_names_change_nothing(adapt, reading_guide, names):
    result = adapt(guide=reading_guide, classes=names)
    without = adapt(guide=reading_guide, set={"propagation.read_names": False})
    assert "Left out the guide's reading" in result.reason
    assert not changed(weights(result), weights(without))


def test_descriptions_stand_in_for_codes(adapt, reading_guide, tmp_path):
    lines = [f"D{i}: something {colour}" for i, colour in enumerate(CLASSES)]
    (path := tmp_path / "phrases.txt").write_text("\n".join(lines))
    options = {"classes": ["D0", "D1", "D2", "D3"], "class_descriptions": path}
    assert "Trusted" in adapt(guide=reading_guide, **options).reason
    for guide, plugin, message in [
        (None, "auto", "Add --guide"),
        (nn.Flatten(), "auto", "no text tower"),
        (reading_guide, "colearn", "would not use --class-descriptions"),
    ]:
        with pytest.raises(InputError, match=message):
            adapt(guide=guide, plugin=plugin, **options)


def test_one_meaningless_name_among_true_ones_keeps_its_class():
    truth = F.one_hot(torch.arange(400) % 8).float()
    logits, scores = 3 * truth + torch.randn(400, 8), 8 * truth + torch.randn(400, 8)
    scores[:, 0] = torch.randn(400) - 6
    trust, usable = trust_in_names(scores, logits)
    assert (trust, usable.tolist()) == (1, [False] + [True] * 7)
    labels = (logits + name_evidence(scores, trust, usable)).argmax(dim=1)
    assert (labels[::8] == 0).float().mean() > 0.9


@pytest.mark.parametrize(
    "text",
    [
        "golf_club: a club, for golf\ngolf: a game",
        '\ufeffname,description\r\nGolf club,"a club, for golf"\r\n\r\ngolf,a game\r\n',
        "# phrases\ngolf club\ta club, for golf\ngolf\ta game",
        "id;description;class\n1;a\u00a0game;golf\n2;a club, for golf;golf club",
        "golf;a game;\ngolf club;a club, for golf;",
        "golf club a club, for golf\ngolf = a game",
    ],
)
def test_descriptions_are_read_as_people_save_them(tmp_path, text):
    (path := tmp_path / "phrases.txt").write_text(text)
    found = class_phrases(["golf", "golf_club", "tee_peg"], path)
    assert found == [["a game"], ["a club, for golf"], ["a photo of a tee peg."]]


@pytest.mark.parametrize(
    ("text", "message"),
    [("gulf: a game", "Did you mean 'golf'"), ("golf:", "no phrase"), ("", "no class")],
)
def test_a_slip_in_the_descriptions_is_named(tmp_path, text, message):
    (path := tmp_path / "phrases.txt").write_text(text)
    with pytest.raises(InputError, match=message):
        class_phrases(["golf", "tee"], path)


@pytest.mark.parametrize("family", ["CLIP", "Siglip"])
def test_a_plugin_gets_the_scores_that_transformers_gives(run, tmp_path, family):
    import tokenizers
    import transformers

    words = ["[PAD]", "[UNK]", "a", "photo", "of", "0", "1", "2", "."]
    vocabulary = tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, "[UNK]")
    splitter = tokenizers.Tokenizer(vocabulary)
    splitter.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=splitter, pad_token="[PAD]")
    tower = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    tower["num_attention_heads"] = 2
    config = getattr(transformers, f"{family}Config")(
        text_config={**tower, "vocab_size": 9, "max_position_embeddings": 8, "eos_token_id": 8},
        vision_config={**tower, "image_size": 16, "patch_size": 8},
    )
    model = getattr(transformers, f"{family}Model")(config).eval()
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "guide")
    processor = {
        "image_processor_type": "SiglipImageProcessor",
        "size": {"height": 16, "width": 16},
    }
    (tmp_path / "guide/preprocessor_config.json").write_text(json.dumps(processor))
    body = f"""
        @hookimpl
        def start_stage(self, context):
            torch.save(context.guide_scores, {str(tmp_path / "scores.pt")!r})
    """
    plugins = ["shot", plugin_file(tmp_path, body, manifest="needs=('guide',)")]
    run(plugin=plugins, guide=tmp_path / "guide", epochs=1, precision="float32")

    phrases = [f"a photo of a {number}." for number in range(3)]
    tokens = tokenizer(phrases, padding="max_length", max_length=8, return_tensors="pt")
    pixels = torch.tensor(toy.stripes(96, seed=1, shifted=True)[0])[:, None].expand(-1, 3, -1, -1)
    expected = model(pixel_values=pixels / 127.5 - 1, **tokens).logits_per_image
    found = torch.load(tmp_path / "scores.pt")
    close(
        found.softmax(1).sort(dim=0).values, expected.softmax(1).sort(dim=0).values.detach(), 1e-4
    )

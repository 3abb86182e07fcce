"""However an image was saved, it decodes to the same pixels."""

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms

from helpers import close
from sfda_engine.data import decoding, pixel_store
from sfda_engine.hooks.preprocessing import Preprocessing

PLAIN = Preprocessing(image_size=16, mean=(0,), std=(1,))
RED, BLUE = (200, 30, 30), (30, 30, 200)


def flag():
    """Red above blue."""
    image = Image.new("RGB", (16, 16), RED)
    image.paste(BLUE, (0, 8, 16, 16))
    return image


def gap(path, expected):
    pixels = decoding.decode(path, PLAIN).astype(int)
    return np.abs(pixels - np.asarray(expected))[[0, 1, 14, 15]].max()


@pytest.mark.parametrize(
    ("name", "mode", "allowed"),
    [
        *(("a.JPG", "RGB", 12), ("a.webp", "RGB", 12), ("a.tif", "RGB", 0), ("a.bmp", "RGB", 0)),
        *(("a.png", "RGBA", 0), ("a.png", "P", 0), ("a.jpg", "CMYK", 12), ("a.tif", "CMYK", 0)),
    ],
)
def test_formats_and_modes(tmp_path, name, mode, allowed):
    flag().convert(mode, palette=Image.Palette.ADAPTIVE).save(tmp_path / name)
    assert gap(tmp_path / name, flag()) <= allowed


def test_exif_rotation_is_undone(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    flag().rotate(90).save(tmp_path / "a.jpg", exif=exif, quality=95)
    assert gap(tmp_path / "a.jpg", flag()) <= 12


def test_what_is_transparent_is_white(tmp_path):
    Image.new("RGBA", (16, 16), (0, 0, 0, 0)).save(tmp_path / "a.png")
    assert gap(tmp_path / "a.png", 255) == 0


def test_an_image_past_the_limit_is_refused_from_its_header(tmp_path):
    Image.new("1", (9000, 9000)).save(tmp_path / "huge.png")
    (tmp_path / "huge.png").write_bytes((tmp_path / "huge.png").read_bytes()[:200])
    with pytest.raises(ValueError, match="past the limit of 80,000,000"):
        decoding.decode(tmp_path / "huge.png", PLAIN)


@pytest.mark.parametrize("size", [(61, 45), (40, 77)])
@pytest.mark.parametrize(("resize", "to"), [("shorter", 32), ("squash", (32, 32))])
def test_the_input_equals_torchvisions(size, resize, to):
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(*size, 3), dtype=np.uint8))
    mean, std = (0.4, 0.5, 0.6), (0.2, 0.3, 0.4)
    ours = Preprocessing(image_size=28, crop=0.875, resize=resize, mean=mean, std=std)
    steps = [transforms.Resize(to), transforms.CenterCrop(28), transforms.ToTensor()]
    expected = transforms.Compose([*steps, transforms.Normalize(mean, std)])(image)
    close(ours.inputs(torch.tensor(decoding.decode(image, ours))[None])[0], expected)


@pytest.mark.parametrize("augment", ["crop", "jitter", "strong"])
def test_each_image_of_a_batch_is_augmented_apart(augment):
    torch.manual_seed(0)
    preprocessing = Preprocessing(image_size=16, crop=0.5, mean=(0,), std=(1,), flip=True)
    pixels = torch.randint(256, (1, 32, 32, 3), dtype=torch.uint8).repeat(6, 1, 1, 1)
    views = preprocessing.finished(preprocessing.cropped(pixels, augment), augment)
    assert views.shape == (6, 3, 16, 16)
    assert len(views.flatten(1).unique(dim=0)) == 6
    assert 0 <= views.min() <= views.max() <= 1 + 1e-6


def test_pixels_that_spill_to_disk_come_back_and_leave_no_file(monkeypatch, tmp_path):
    monkeypatch.setattr(pixel_store, "MEMORY_BYTES", 3 * 48)
    monkeypatch.setenv("SFDA_CACHE", str(tmp_path))
    pixels, order = torch.randint(256, (10, 4, 4, 3), dtype=torch.uint8), torch.randperm(10)
    store = pixel_store.PixelStore(10, (4, 4, 3))
    store.put(torch.arange(10), pixels)
    assert store.take(order).equal(pixels[order])
    assert not list(tmp_path.iterdir())

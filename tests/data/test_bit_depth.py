"""However many bits a set was saved with, it gives the 8-bit result."""

import struct
import zlib

import numpy as np
import pytest
from PIL import Image

import sfda_engine
from sfda_engine import InputError
from sfda_engine.data.bit_depth import surveyed
from sfda_engine.data.decoding import decode_row
from sfda_engine.data.sources import open_images
from sfda_engine.hooks.preprocessing import Preprocessing

PLAIN = Preprocessing(image_size=8, mean=(0,), std=(1,))
COLOURS = np.random.default_rng(0).integers(256, size=(3, 8, 8, 3))
COLOURS[1] //= 8  # A dark image must stay dark.


def colour_png(path, values):
    """Pillow cannot write 16-bit colour."""
    header = struct.pack(">2I5B", values.shape[1], values.shape[0], 16, 2, 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    chunks = (b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND")
    framed = (struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks)
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))


def decoded(source, **levels):
    images = surveyed(open_images(source), **levels)
    return np.stack([decode_row(images, row, PLAIN) for row in range(len(images))])


@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
@pytest.mark.parametrize("form", ["png", "tif", "int32 tif", "pgm", "colour png", "npz", "dataset"])
def test_every_depth_and_form(tmp_path, bits, form):
    expected = COLOURS if form in ("colour png", "npz") else COLOURS[..., :1]
    values = (expected * (2**bits - 1) / 255).round().astype("i4" if "int32" in form else "u2")
    source = {"npz": tmp_path / "a.npz", "dataset": list(values)}.get(form, tmp_path)
    if form == "npz":
        np.savez(source, images=values)
    for number, image in enumerate(values if source is tmp_path else ()):
        if form == "colour png":
            colour_png(tmp_path / f"{number}.png", image)
        else:
            Image.fromarray(image[..., 0]).save(tmp_path / f"{number}.{form[-3:]}")
    assert (decoded(source) == expected).all()


def test_a_given_level_clips_and_negative_values_need_one():
    images = list(np.full((2, 8, 8), [[[-5]], [[900]]], np.int16))
    with pytest.raises(InputError, match="negative"):
        decoded(images)
    assert decoded(images, given=500)[:, 0, 0, 0].tolist() == [0, 255]


def test_the_level_is_in_the_plan_and_stays_with_the_model(run, stripes, tmp_path, capsys):
    given = dict(np.load(stripes / "target.npz"))
    deep = (given["images"] * (4095 / 255)).round().astype("u2")
    np.savez(tmp_path / "deep.npz", images=deep, labels=given["labels"])
    result = run(target=tmp_path / "deep.npz", quiet=False)
    assert "white at 4095" in capsys.readouterr().err
    assert result.confidence_after == run().confidence_after
    dark = [
        sfda_engine.predict(result.folder, [image]).confidence
        for image in (
            given["images"][0] // 8,
            (given["images"][0] // 8 * (4095 / 255)).round().astype("u2"),
        )
    ]
    assert dark[0] == dark[1]

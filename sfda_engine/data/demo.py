"""The built-in demo: printed digits, drawn here, to scikit-learn's handwritten ones."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from sfda_engine.data.arrays import from_arrays
from sfda_engine.data.images import Images

_SIDE = 32
_PRINTED = 2000
_FONTS = (
    *("DejaVuSans", "DejaVuSans-Bold", "DejaVuSans-Oblique", "DejaVuSansMono"),
    *("DejaVuSansMono-Bold", "DejaVuSerif", "DejaVuSerif-Bold", "DejaVuSerif-Italic"),
    *("STIXGeneral", "STIXGeneralBol", "STIXGeneralItalic", "cmb10", "cmr10", "cmss10", "cmtt10"),
)


def printed_digits() -> Images:
    import matplotlib

    folder = Path(matplotlib.get_data_path(), "fonts", "ttf")
    fonts = [ImageFont.truetype(folder / f"{name}.ttf", 48) for name in _FONTS]
    random = np.random.default_rng(0)
    labels = np.arange(_PRINTED) % 10
    images = [_draw(str(digit), fonts[random.integers(len(fonts))], random) for digit in labels]
    return from_arrays("printed digits (demo)", np.stack(images), labels)


def _draw(digit: str, font: ImageFont.FreeTypeFont, random: np.random.Generator) -> np.ndarray:
    page = Image.new("L", (96, 96))
    stroke = int(random.integers(3))
    ImageDraw.Draw(page).text((48, 48), digit, 255, font, anchor="mm", stroke_width=stroke)
    page = page.rotate(random.uniform(-12, 12), Image.Resampling.BILINEAR)
    glyph = page.crop(page.getbbox())
    height = int(random.integers(_SIDE - 6, _SIDE + 1))
    width = min(_SIDE, round(height * glyph.width / glyph.height * random.uniform(0.85, 1.15)))
    image = Image.new("L", (_SIDE, _SIDE))
    image.paste(glyph.resize((width, height)), ((_SIDE - width) // 2, (_SIDE - height) // 2))
    return np.asarray(image)


def handwritten_digits() -> Images:
    """Alpaydin and Kaynak's 1,797 digits of 8 × 8 pixels (UCI), as scikit-learn ships them."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    return from_arrays("handwritten digits (demo)", digits.images / 16, digits.target)

"""How a page shows one of the user's images."""

import base64
import contextlib
import io
import os
from pathlib import Path
from urllib.parse import quote

from PIL import Image

from sfda_engine.data.decoding import decode_row
from sfda_engine.data.images import Images
from sfda_engine.hooks.preprocessing import Preprocessing


def linked(images: Images, row: int, page: Path) -> str | None:
    """A relative address, which shows nothing once the page is forwarded. None without a file."""
    if not images.has_a_file_each:
        return None
    with contextlib.suppress(ValueError):  # On Windows, no relative path leads to another drive.
        relative = os.path.relpath(images.files[row], page.parent.resolve())
        return "./" + quote(os.fsencode(Path(relative).as_posix()))
    return images.files[row].absolute().as_uri()


def embedded(images: Images, row: int, side: int) -> str | None:
    """The image itself, as an address. None if its file has gone, which must not cost a run."""
    jpeg, shape = (
        io.BytesIO(),
        Preprocessing(image_size=side, mean=(0,), std=(1,), resize="shorter"),
    )
    with contextlib.suppress(OSError, ValueError):
        Image.fromarray(decode_row(images, row, shape)).save(jpeg, "JPEG")
        return f"data:image/jpeg;base64,{base64.b64encode(jpeg.getvalue()).decode()}"
    return None

"""How a page shows one of the user's images."""

import base64
import contextlib
import io
import os
from pathlib import Path
from urllib.parse import quote

from sfda_engine.data.decoding import viewable
from sfda_engine.data.images import Images

_IN_BROWSERS = (".jpg", ".jpeg", ".png", ".gif", ".webp", ".bmp", ".avif")


def shows_in_browsers(images: Images, row: int) -> bool:
    """Whether a link would do. Past 8 bits, a browser may show an image as black."""
    known = images.has_a_file_each and images.files[row].suffix.lower() in _IN_BROWSERS
    return known and not images.white_level_of(row)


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
    with contextlib.suppress(OSError, ValueError):
        jpeg, image = io.BytesIO(), viewable(images, row)
        image.thumbnail((side, side))
        image.save(jpeg, "JPEG")
        return f"data:image/jpeg;base64,{base64.b64encode(jpeg.getvalue()).decode()}"
    return None

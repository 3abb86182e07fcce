"""Draws the README's picture from a real run of the demo: python tests/docs/picture.py"""

import contextlib
import io
import re
import tempfile
from pathlib import Path
from unittest import mock

from rich.console import Console

import sfda_engine

picture = Path(__file__).resolve().parents[2] / "docs/run.svg"
console = Console(record=True, width=112, file=io.StringIO(), markup=False, highlight=False)
console.print("$ sfda-engine run --set deepen.epochs=4 --out runs/demo")
with (
    tempfile.TemporaryDirectory() as folder,
    contextlib.chdir(folder),
    mock.patch("sfda_engine.progress.plain_console", return_value=console),
    mock.patch.object(
        console, "print", lambda text, show=console.print, style=None, **_: show(text, style=style)
    ),
):
    sfda_engine.adapt(set={"deepen.epochs": 4}, out="runs/demo")
# Without its web fonts, the picture fetches nothing.
picture.write_text(re.sub(r"@font-face \{.*?\}", "", console.export_svg(title=""), flags=re.S))

"""Rendering the HTML pages. Escaping is always on, so users' names stay text."""

from pathlib import Path
from typing import Any

import jinja2

from sfda_engine.files import write_atomically

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("sfda_engine.results", "templates"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def write_page(template: str, path: Path, **values: Any) -> None:
    write_atomically(path, _TEMPLATES.get_template(f"{template}.html.jinja").render(**values))

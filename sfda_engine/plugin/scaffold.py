"""`new-plugin`: a small distribution to start a method from."""

import keyword
import re
from importlib.resources import files
from pathlib import Path
from string import Template

from sfda_engine.errors import InputError
from sfda_engine.plugin.discovery import installed
from sfda_engine.plugin.manifest import API_VERSION

_FILES = {
    "pyproject.toml": "pyproject",
    "README.md": "readme",
    "$package/__init__.py": "manifest",
    "$package/plugin.py": "plugin",
    "tests/test_$package.py": "test",
}


def write_plugin(name: str, folder: Path | None = None) -> Path:
    """Write the distribution `sfda-NAME`, by default into a new folder called `name`."""
    if not re.fullmatch(r"[a-z][a-z0-9]*([-_][a-z0-9]+)*", name):
        raise InputError(f"{name!r} cannot name a plugin. Use lower case, digits and dashes.")
    if name in (*installed(), "engine", "plugins", "source", "adapt"):
        raise InputError(
            f"the name {name} is taken. `sfda-engine list-plugins` shows those in use."
        )
    folder = folder or Path(name)
    if folder.is_file() or any(folder.glob("*")):
        raise InputError(f"{folder} is not an empty folder. Give --out a new one.")
    words = re.split("[-_]", name)
    title = "".join(map(str.title, words))
    values = {
        "name": name,
        "package": "_".join(["sfda", *words]),
        "Class": title + "Plugin" * (keyword.iskeyword(title) or title in ("Step", "Tensor")),
        "api_version": API_VERSION,
    }
    for path, template in _FILES.items():
        text = (files(__package__) / "template" / f"{template}.txt").read_text(encoding="utf-8")
        file = folder / Template(path).substitute(values)
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(Template(text).substitute(values), encoding="utf-8")
    return folder

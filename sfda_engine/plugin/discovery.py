"""Finding plugins, installed or in a file, and loading a manifest only when it is asked for."""

import sys
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from importlib import invalidate_caches
from importlib.metadata import EntryPoint, entry_points
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

from sfda_engine.errors import InputError, unknown
from sfda_engine.plugin.manifest import API_VERSION, Manifest

GROUP = "sfda_engine.plugins"


@dataclass(frozen=True)
class Found:
    """A plugin that is not loaded yet. Only an error has more than one loader."""

    name: str
    distribution: str
    loaders: list[Callable[[], object]]

    def load(self) -> Manifest:
        if len(self.loaders) > 1:
            raise self.broken("several distributions use this name; uninstall all but one")
        try:
            manifest = self.loaders[0]()
        except (Exception, SystemExit) as error:
            raise self.broken(f"{type(error).__name__}: {error}") from error
        if not isinstance(manifest, Manifest):
            raise self.broken(f"it gives a {type(manifest).__name__}, not a Manifest")
        if manifest.api_version != API_VERSION:
            raise self.broken(f"it is for plugin API {manifest.api_version}, not {API_VERSION}")
        return manifest

    def broken(self, reason: str) -> InputError:
        return InputError(f"plugin {self.name} ({self.distribution}) is broken: {reason}")


@cache
def installed() -> dict[str, Found]:
    by_name: dict[str, list[EntryPoint]] = defaultdict(list)
    for point in entry_points(group=GROUP):
        by_name[point.name].append(point)
    return {
        name: Found(
            name,
            ", ".join(f"{point.dist.name} {point.dist.version}" for point in points if point.dist),
            [point.load for point in points],
        )
        for name, points in sorted(by_name.items())
    }


def find(name: str) -> Found:
    if name.endswith(".py"):
        path = Path(name).expanduser()
        if not path.is_file():
            raise InputError(f"there is no plugin file {path}.")
        return Found(path.stem.replace("_", "-"), str(path), [partial(_manifest_in, path)])
    plugins = installed()
    if name not in plugins:
        raise unknown("plugin", name, plugins)
    return plugins[name]


_beside_plugins: set[str] = set()
"""The modules that plugin files have imported from their own folders."""


def _manifest_in(path: Path) -> object:
    """As for a script, the file's folder comes first while it loads. It then stays at the end."""
    folder = str(path.resolve().parent)
    spec = spec_from_file_location(
        f"sfda_file_plugin_{path.stem}", path, submodule_search_locations=[folder]
    )
    assert spec and spec.loader
    while _beside_plugins:  # Another plugin's folder may hold a file of the same name.
        sys.modules.pop(_beside_plugins.pop(), None)
    module = sys.modules[spec.name] = module_from_spec(spec)
    known, was_on_path = set(sys.modules), folder in sys.path
    sys.path.insert(0, folder)
    invalidate_caches()
    try:
        spec.loader.exec_module(module)
    finally:
        sys.path.remove(folder)
        sys.path.extend([] if was_on_path else [folder])
        files = {name: vars(sys.modules[name]).get("__file__") for name in set(sys.modules) - known}
        _beside_plugins.update(n for n, f in files.items() if f and str(Path(f).parent) == folder)
    return module.MANIFEST

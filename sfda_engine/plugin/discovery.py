"""Finding installed plugins, and loading a manifest only when it is asked for."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cache
from importlib.metadata import EntryPoint, entry_points

from sfda_engine.errors import InputError, unknown
from sfda_engine.plugin.manifest import API_VERSION, Manifest

GROUP = "sfda_engine.plugins"


@dataclass(frozen=True)
class Installed:
    name: str
    points: list[EntryPoint]

    @property
    def distribution(self) -> str:
        return ", ".join(f"{p.dist.name} {p.dist.version}" for p in self.points if p.dist)

    def load(self) -> Manifest:
        if len(self.points) > 1:
            raise self.broken("several distributions use this name; uninstall all but one")
        try:
            manifest = self.points[0].load()
        except (Exception, SystemExit) as error:
            raise self.broken(f"{type(error).__name__}: {error}") from error
        if not isinstance(manifest, Manifest):
            raise self.broken(f"its entry point names a {type(manifest).__name__}, not a Manifest")
        if manifest.api_version != API_VERSION:
            raise self.broken(f"it is for plugin API {manifest.api_version}, not {API_VERSION}")
        return manifest

    def broken(self, reason: str) -> InputError:
        return InputError(f"plugin {self.name} ({self.distribution}) is broken: {reason}")


@cache
def installed() -> dict[str, Installed]:
    found = defaultdict(list)
    for point in entry_points(group=GROUP):
        found[point.name].append(point)
    return {name: Installed(name, found[name]) for name in sorted(found)}


def find(name: str) -> Installed:
    plugins = installed()
    if name not in plugins:
        raise unknown("plugin", name, plugins)
    return plugins[name]

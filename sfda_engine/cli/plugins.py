"""`list-plugins`, `show-plugin` and `new-plugin`."""

import json
import shlex
from pathlib import Path
from typing import Annotated, Any

import typer

from sfda_engine.cli import options as o
from sfda_engine.errors import InputError

_WORDS = {
    "source": "source images",
    "labeled_target": "target labels",
    "pixels": "pixels",
    "open_set": "open set",
}


def list_plugins(as_json: o.Json = False) -> None:
    """List the installed methods, and what each needs besides the target's images."""
    from sfda_engine.plugin.discovery import installed

    entries = [_entry(name) for name in installed()]
    if as_json:
        typer.echo(json.dumps(entries, indent=2))
        return
    rows = [
        [
            entry["name"],
            entry.get("summary") or entry["broken"],
            *(_in_words(entry.get(key, ())) for key in ("needs", "handles")),
            entry["distribution"],
        ]
        for entry in entries
    ]
    _print_table(["plugin", "summary", "needs", "can use", "from"], rows)


def show_plugin(
    name: Annotated[
        str, typer.Argument(help="As `list-plugins` shows it.", autocompletion=o.plugin_names)
    ],
) -> None:
    """Show a method's paper, needs, settings and presets."""
    from sfda_engine.plugin.selection import select, split_choice

    selections, entry = select([name]), _entry(split_choice(name)[0])
    presets = dict.fromkeys(preset for s in selections for preset in s.manifest.presets)
    typer.echo(f"{entry['name']} ({entry['distribution']}): {entry['summary']}")
    facts = {
        "Paper": entry["citation"],
        "Needs": _in_words(entry["needs"]) or "only the target's images",
        "Can use": _in_words(entry["handles"]),
        "Includes": ", ".join(s.name for s in selections if s.name != s.family),
        "Presets": ", ".join(presets),
    }
    typer.echo("\n".join(f"{title}: {fact}" for title, fact in facts.items() if fact))
    rows = [
        [f"{s.name}.{key}", str(s.pinned.get(key, field.default)), field.description or ""]
        for s in selections
        for key, field in s.manifest.settings.model_fields.items()
    ]
    if rows:
        _print_table(["--set", "default", "meaning"], rows)


def new_plugin(
    name: Annotated[str, typer.Argument(help="In lower case, with dashes.")],
    out: Annotated[Path | None, o.option(None, "The folder to write. Default: NAME.")] = None,
) -> None:
    """Write a small installable plugin to start a method from."""
    from sfda_engine.plugin.scaffold import write_plugin

    folder = write_plugin(name, out)
    path = shlex.quote(str(folder) if folder.is_absolute() else f"./{folder}")
    typer.echo(
        f"Wrote {folder}. Next:\n  pip install -e {path}\n"
        f"  sfda-engine run --plugin {name}\n  pytest {path}"
    )


def _entry(name: str) -> dict[str, Any]:
    from sfda_engine.plugin.discovery import find
    from sfda_engine.plugin.selection import select

    entry: dict[str, Any] = {"name": find(name).name, "distribution": find(name).distribution}
    try:
        manifests = [s.manifest for s in sorted(select([name]), key=lambda s: s.name != s.family)]
    except InputError as error:
        return entry | {"broken": str(error)}
    return entry | {
        "broken": None,
        "summary": manifests[0].summary,
        "citation": manifests[0].citation,
        "needs": list(dict.fromkeys(need for manifest in manifests for need in manifest.needs)),
        "handles": [
            use
            for use in dict.fromkeys(use for manifest in manifests for use in manifest.handles)
            if use != "open_set" or all(use in m.handles for m in manifests if m.factory)
        ],
    }


def _in_words(names: list[str]) -> str:
    return ", ".join(_WORDS.get(name, name) for name in names)


def _print_table(columns: list[str], rows: list[list[str]]) -> None:
    from rich import box
    from rich.table import Table

    from sfda_engine.progress import plain_console

    table = Table(*columns, box=box.SIMPLE_HEAD)
    table.columns[0].no_wrap = True
    for row in rows:
        table.add_row(*row)
    plain_console().print(table)

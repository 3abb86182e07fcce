"""Writes the parts of the manual that follow from the code: python tests/docs/reference.py"""

import inspect
import re
from pathlib import Path

import typer.main

import sfda_engine
from sfda_engine.cli.main import app
from sfda_engine.hooks.specs import Hooks
from sfda_engine.hooks.stage import Recipe
from sfda_engine.plugin.composition import HOOKS
from sfda_engine.plugin.discovery import find
from sfda_engine.training.health import GuardSettings

DOCS = Path(__file__).parents[2] / "docs"


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(
        "| " + " | ".join(c.replace("|", "\\|") for c in line) + " |" for line in lines
    )


def fields(kind, prefix):
    def default(field):
        return "" if field.is_required() or field.default is None else str(field.default)

    rows = [[f"`{prefix}.{k}`", default(f), f.description] for k, f in kind.model_fields.items()]
    return table(["Setting", "Default", "Meaning"], rows)


def settings(name):
    manifest = find(name).load()
    presets = ", ".join(f"`{preset}`" for preset in manifest.presets if preset != "demo")
    parts = [fields(manifest.settings, name)] if manifest.settings.model_fields else []
    return "\n\n".join(parts + [f"Presets: {presets}."] * bool(presets))


def commands():
    def spelt(parameter):
        if parameter.param_type_name == "argument":
            return f"`{parameter.name.upper()}`"
        value = f" {parameter.metavar}" if parameter.metavar else ""
        return f"`{'/'.join(parameter.opts + parameter.secondary_opts)}{value}`"

    sections, explained = [], set()
    for name, command in typer.main.get_command(app).commands.items():
        rows = [(spelt(parameter), parameter.help) for parameter in command.params]
        again = [
            row[0].split()[0].strip("`") for row in rows if row in explained and "--" in row[0]
        ]
        new = [row for row in rows if row not in explained or "--" not in row[0]]
        explained |= set(rows)
        sections += [f"### {name}", command.help, *[table(["Option", "Meaning"], new)] * bool(new)]
        sections += [f"As above: {', '.join(f'`{flag}`' for flag in again)}."] * bool(again)
    return "\n\n".join(sections)


def signature(function):
    found = inspect.signature(function)
    names = ", ".join(name for name in found.parameters if name != "self")
    return f"{function.__name__}({names})"


def hooks():
    specifications = [getattr(Hooks, name) for name in HOOKS]
    return "\n\n".join(f"### `{signature(f)}`\n\n{inspect.getdoc(f)}" for f in specifications)


def kind(name):
    found = getattr(sfda_engine, name)
    parts = [inspect.getdoc(found)]
    for member, value in vars(found).items():
        function = value.fget if isinstance(value, property) else value
        if inspect.isfunction(function) and function.__doc__ and not member.startswith("_"):
            title = member if isinstance(value, property) else signature(function)
            parts.append(f".{title}\n    " + inspect.getdoc(function).replace("\n", "\n    "))
    text = re.sub(r" +\n", "\n", "\n\n".join(parts))
    return f"### `{name}`\n\n```text\n{text}\n```"


WRITERS = {
    "settings": settings,
    "guard": lambda: fields(GuardSettings, "guard"),
    "recipe": lambda: fields(Recipe, "STAGE"),
    "commands": commands,
    "hooks": hooks,
    "types": lambda *names: "\n\n".join(map(kind, names)),
}


def refreshed(page):
    def fill(match):
        writer, *arguments = match[1].split()
        return f"<!-- generated: {match[1]} -->\n{WRITERS[writer](*arguments)}\n<!-- end -->"

    return re.sub(r"<!-- generated: (.*?) -->.*?<!-- end -->", fill, page.read_text(), flags=re.S)


if __name__ == "__main__":
    for page in DOCS.rglob("*.md"):
        page.write_text(refreshed(page))

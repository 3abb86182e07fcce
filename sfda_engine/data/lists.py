"""List files and JSON Lines, and finding the files that they name."""

import json
import re
from collections import Counter, defaultdict
from pathlib import Path, PurePosixPath

from sfda_engine.data.folders import read_folder
from sfda_engine.data.images import Images
from sfda_engine.data.manifests import Entry, entries_of, read_manifest
from sfda_engine.data.suffixes import SUFFIXES, is_image_name
from sfda_engine.errors import InputError, some
from sfda_engine.files import read_text

_LINE = re.compile(rf'"?(.*\.(?:{"|".join(SUFFIXES)}))"?(?:[\s,;]+"?(.*?)"?)?', re.IGNORECASE)
_SAMPLE = 50
"""Names enough to tell which folder a list means."""


def read_list(path: Path, data_root: Path | None) -> Images:
    entries = read_entries(path)
    if not entries:
        raise InputError(f"{path} lists no images. Each line should be `path` or `path label`.")
    names = [name.replace("\\", "/") for name, _ in entries]
    files = locate(names, path, data_root)
    # A line that starts with # is a comment, unless a file has that name.
    kept = [row for row, name in enumerate(names) if name[0] != "#" or files[row].is_file()]
    comments = {names[row]: "commented out" for row in sorted({*range(len(names))} - {*kept})}
    files, labels = [files[row] for row in kept], [entries[row][1] or None for row in kept]
    names = [names[row] for row in kept]
    return Images(str(path), names, files.__getitem__, labels, files=files, passed_over=comments)


def read_entries(path: Path) -> list[Entry]:
    suffix = path.suffix.lower()
    if suffix in (".jsonl", ".ndjson"):
        return _json_lines(path)
    return (read_manifest(path) if suffix in (".csv", ".tsv") else None) or _lines(path)


def _lines(path: Path) -> list[Entry]:
    entries: list[Entry] = []
    lines = [
        (n, line) for n, line in enumerate(map(str.strip, read_text(path).split("\n")), 1) if line
    ]
    for number, line in lines:
        if match := _LINE.fullmatch(line):
            entries.append((match[1], match[2]))
        elif (
            entries and line[0] != "#"
        ):  # What stands above the first image is a title or a header.
            raise InputError(f"{path}, line {number}: {line[:80]!r} names no image file.")
    # Ids without a suffix.
    cells = (re.split(r"[\s,;]+", line, maxsplit=1) for _, line in lines if line[0] != "#")
    return entries or [(each[0], "".join(each[1:])) for each in cells if each[0]]


def _json_lines(path: Path) -> list[Entry]:
    records = []
    for number, line in enumerate(read_text(path).split("\n"), start=1):
        try:
            records += [(number, dict(json.loads(line)))] if line.strip() else []
        except ValueError, TypeError:
            raise InputError(f"{path}, line {number}: this is not a JSON object.") from None
    header = list(dict.fromkeys(key for _, record in records for key in record))
    rows = [
        (number, ["" if record.get(key) is None else str(record[key]) for key in header])
        for number, record in records
    ]
    return entries_of(path, [(0, header), *rows]) or []


def locate(names: list[str], listing: Path, data_root: Path | None) -> list[Path]:
    """The files that `names` mean.

    One rule serves the whole list, so that a missing file is never swapped for a namesake.
    """
    sample = names[:: max(1, len(names) // _SAMPLE)]
    rules = [(listing.parent, 0), (Path(), 0)]
    if data_root:
        rules = [(data_root, dropped) for dropped in range(max(n.count("/") for n in sample) + 1)]

    def apply(rule: tuple[Path, int], name: str) -> Path:
        base, dropped = rule
        return base.joinpath(*name.split("/")[dropped:]) if data_root else base / name

    hits = Counter({rule: sum(_is_file(apply(rule, name)) for name in sample) for rule in rules})
    rule, found = hits.most_common(1)[0]
    if found:
        return [apply(rule, name) for name in names]
    return _searched(names, listing, data_root or listing.parent)


def _is_file(path: Path) -> bool:
    return len(path.name) < 256 and "\0" not in str(path) and path.is_file()


def _searched(names: list[str], listing: Path, root: Path) -> list[Path]:
    """Names that leave out a suffix or their folders are looked for under `root`."""
    try:
        held = read_folder(root).names
    except InputError:
        held = []
    places: dict[str, list[str]] = defaultdict(list)
    for name in held:
        parts = PurePosixPath(name).parts
        for tail in ("/".join(parts[start:]) for start in range(len(parts))):
            places[tail].append(name)
            if is_image_name(tail):
                places[tail.rpartition(".")[0]].append(name)
    matches = [places.get(name, []) for name in names]
    if any(len(each) > 1 for each in matches):  # As train.csv means train/, and not test/.
        word = re.split(r"[\W_]", listing.stem.lower())[0]
        matches = [
            [p for p in each if word in p.lower().rpartition("/")[0]] or each for each in matches
        ]
    if twice := next((each for each in matches if len(each) > 1), None):
        raise InputError(
            f"{listing} names an image that could be any of {some(twice)}. Give --data-root the "
            "folder that it means."
        )
    if not any(matches):
        raise InputError(
            f"{listing} lists images, such as {names[0][:200]}, that are not in {root}. Give "
            "--data-root the folder that holds them."
        )
    return [root / (each[0] if each else name) for name, each in zip(names, matches, strict=True)]

"""Class names in output order, from a file or as a checkpoint holds them."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from sfda_engine.data.classes import canonical
from sfda_engine.data.tables import read_rows
from sfda_engine.errors import InputError, some
from sfda_engine.files import read_json, read_text

_JSON_ENTRIES = (
    *("id2label", "label2id", "class_to_idx", "idx_to_class", "label_names", "class_names"),
    *("classes", "labels", "names"),
)
_INDEXED = (
    re.compile(r"(?P<index>\d+)(?:\s*[:,;=]\s*|[.)]?\s+)(?P<name>.+)"),
    re.compile(r"(?P<name>.+?)(?:\s*[:,;=]\s*|\s+)(?P<index>\d+)"),
)
_TITLES = re.compile(r"((class|label|category)(es|s)?[ _]?(names?)?|names?)", re.IGNORECASE)


def read_classes(given: str | Sequence[str], origin: str = "the class list") -> list[str]:
    """From a file or a list."""
    origin = given if isinstance(given, str) else origin
    lines = _from_file(Path(given)) if isinstance(given, str) else given
    names = [canonical(line) for line in lines if line.strip()]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(f"{origin} names {some(repeated)} more than once.")
    if len(names) < 2:
        raise InputError(f"{origin} must name two classes or more, one a line.")
    return names


def names_in(saved: Any) -> list[str] | None:
    """From a list, or a dict between indices and names. None if it is neither.

    A repeated name, as ImageNet's two cranes, gets its index.
    """
    if isinstance(saved, Mapping):
        pairs = list(saved.items())
        if all(isinstance(value, int) for _, value in pairs):
            pairs = [(index, name) for name, index in pairs]
        saved = _by_index(pairs) if all(str(index).isdecimal() for index, _ in pairs) else None
    if not isinstance(saved, list | tuple) or not saved:
        return None
    # Keras pairs each WordNet id with a name.
    names = [each[-1] if isinstance(each, list | tuple) and each else each for each in saved]
    if not all(isinstance(name, str | int) for name in names):
        return None
    counts = Counter(names)
    return [canonical(f"{n} ({i})" if counts[n] > 1 else str(n)) for i, n in enumerate(names)]


def _by_index(pairs: Sequence[tuple[Any, Any]]) -> list[Any] | None:
    """None unless the indices count from 0 or 1, in any order."""
    indices = sorted(int(index) for index, _ in pairs)
    if indices not in (list(range(len(pairs))), list(range(1, len(pairs) + 1))):
        return None
    return [name for _, name in sorted(pairs, key=lambda pair: int(pair[0]))]


def _from_file(path: Path) -> list[str]:
    text, suffix = read_text(path), path.suffix.lower()
    if suffix == ".json" or re.match(r'\s*[\[{]\s*"', text):
        content = read_json(path)
        inner = [content.get(key) for key in _JSON_ENTRIES] if isinstance(content, dict) else []
        if not (names := next(filter(None, map(names_in, [content, *inner])), None)):
            raise InputError(f"{path} holds neither a list of names, nor one for every index.")
        return names
    if suffix in (".csv", ".tsv"):
        return _from_table(path)
    lines = [line.strip() for line in text.split("\n") if line.strip()]
    return _without_indices(lines, path) or lines


def _from_table(path: Path) -> list[str]:
    tables = ([[c for c in cells if c] for _, cells in read_rows(path, d)] for d in ";\t,")
    rows = max(tables, key=lambda table: len(table[-1]) if table else 0)
    if len(rows) == 1:
        return rows[0]
    if all(len(cells) == 1 for cells in rows):
        names = [cells[0] for cells in rows]
        names = names[1:] if names and _TITLES.fullmatch(names[0]) else names
        return _without_indices(names, path) or names
    if indexed := _without_indices(["\t".join(cells) for cells in rows if len(cells) == 2], path):
        return indexed
    raise InputError(f"{path} must have one column of names, and at most one of indices.")


def _without_indices(lines: list[str], path: Path) -> list[str] | None:
    """The names, if every line but a header has an index. `1 star, 2 stars` are names already."""
    for pattern in _INDEXED:
        matches = [match for line in lines if (match := pattern.fullmatch(line))]
        header = len(matches) == len(lines) - 1 and not pattern.fullmatch(lines[0])
        worded = header and any(_TITLES.fullmatch(w) for w in re.split(r"[\s,;:]+", lines[0]))
        names = [match["name"].strip("\"',") for match in matches]
        if (len(matches) == len(lines) or worded) and len({n.rstrip("s") for n in names}) == len(
            names
        ) > 1:
            pairs = [(match["index"], name) for match, name in zip(matches, names, strict=True)]
            if ordered := _by_index(pairs):
                return ordered
            if all(re.search("[:,;=\t]", line) for line in lines):
                raise InputError(f"{path}: its indices must count from 0 or 1, with none left out.")
    return None

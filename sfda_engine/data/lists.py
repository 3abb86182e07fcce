"""List files (`path label`, or paths alone) and CSV manifests."""

import re
from collections import Counter
from pathlib import Path

from sfda_engine.data.images import SUFFIXES, Images, is_image_name
from sfda_engine.data.tables import Row, read_rows
from sfda_engine.errors import InputError
from sfda_engine.files import read_text

Entry = tuple[str, str | None]

_LINE = re.compile(rf'"?(.*\.(?:{"|".join(SUFFIXES)}))"?(?:[\s,;]+"?(.*?)"?)?', re.IGNORECASE)
_LABEL_WORDS = ("label", "class", "category", "target")


def read_list(path: Path, data_root: Path | None) -> Images:
    entries = _table(path) if path.suffix.lower() in (".csv", ".tsv") else _lines(path)
    if not entries:
        raise InputError(f"{path} lists no images. Each line should be `path` or `path label`.")
    names = [name.replace("\\", "/") for name, _ in entries]
    files = _locate(names, path, data_root)
    labels = [label or None for _, label in entries]
    return Images(str(path), names, files.__getitem__, labels, files=files)


def _lines(path: Path) -> list[Entry]:
    entries: list[Entry] = []
    for number, line in enumerate(map(str.strip, read_text(path).split("\n")), start=1):
        if not line or line.startswith("# "):
            continue
        if match := _LINE.fullmatch(line):
            entries.append((match[1], match[2]))
        elif entries:  # What stands above the first image is a title or a header.
            raise InputError(f"{path}, line {number}: {line[:80]!r} names no image file.")
    return entries


def _table(path: Path) -> list[Entry]:
    def fit(rows: list[Row]) -> tuple[int, int]:
        """The right delimiter sets a file name apart in the most rows, and splits every one."""
        widths = [len(cells) for _, cells in rows[:200] if any(map(is_image_name, cells))]
        return len(widths), min(widths, default=0)

    rows = max((read_rows(path, delimiter) for delimiter in ",;\t"), key=fit)
    first = next((i for i, (_, row) in enumerate(rows) if any(map(is_image_name, row))), None)
    if first is None:
        return _lines(path)
    width = len(rows[first][1])
    header = rows[first - 1][1] if first and len(rows[first - 1][1]) >= width else None
    name_column = next(i for i, cell in enumerate(rows[first][1]) if is_image_name(cell))
    label_column = _label_column(path, header, rows[first:], name_column)
    entries: list[Entry] = []
    for line, cells in rows[first:]:
        if cells == header:
            continue
        if name_column >= len(cells) or not is_image_name(cells[name_column]):
            raise InputError(f"{path}, line {line}: column {name_column + 1} names no image file.")
        entries.append((cells[name_column], dict(enumerate(cells)).get(label_column)))
    return entries


def _label_column(path: Path, header: list[str] | None, rows: list[Row], name_column: int) -> int:
    """The column that holds labels, or -1."""
    columns = sorted({i for _, row in rows for i, cell in enumerate(row) if cell} - {name_column})
    if header:
        titles = {i: header[i].lower() for i in columns if i < len(header)}
        exact = [i for i, title in titles.items() if title == "label"]
        columns = exact or [i for i in titles if any(word in titles[i] for word in _LABEL_WORDS)]
    if len(columns) > 1:
        raise InputError(
            f"{path}: columns {' and '.join(str(i + 1) for i in columns)} could each hold the "
            "labels. Give the file a header line, and call the right one `label`."
        )
    return columns[0] if columns else -1


def _locate(names: list[str], listing: Path, data_root: Path | None) -> list[Path]:
    """The files that `names` mean.

    One rule serves the whole list, so that a missing file is never swapped for a namesake.
    """
    sample = names[:: max(1, len(names) // 50)]
    rules = [(listing.parent, 0), (Path(), 0)]
    if data_root:
        rules = [(data_root, dropped) for dropped in range(max(n.count("/") for n in sample) + 1)]

    def apply(rule: tuple[Path, int], name: str) -> Path:
        base, dropped = rule
        return base.joinpath(*name.split("/")[dropped:]) if data_root else base / name

    hits = Counter({rule: sum(apply(rule, name).is_file() for name in sample) for rule in rules})
    rule, found = hits.most_common(1)[0]
    if not found:
        raise InputError(
            f"{listing} lists images, such as {names[0]}, that are not in "
            f"{data_root or listing.parent}. Give --data-root the folder that holds them."
        )
    return [apply(rule, name) for name in names]

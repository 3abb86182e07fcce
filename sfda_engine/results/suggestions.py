"""Images to label, as a CSV file and as a page that fills that file in."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from sfda_engine.data.tables import as_csv
from sfda_engine.results.pages import render

COLUMNS = ("path", "label", "suggested")
SHORTLIST = 9
"""The likeliest classes that the page offers: one for each number key."""


@dataclass(frozen=True)
class Suggestions:
    """The images most worth labelling, the most useful first.

    Attributes:
        paths: Their files. For a set that has none, and no `out`, their names in it.
        rows: Their positions in the target.
        suggested: The likeliest class of each.
        page: The page for labelling, if one was written.
    """

    paths: list[str]
    rows: list[int]
    suggested: list[str]
    page: Path | None = None

    def csv(self) -> str:
        pairs = zip(self.paths, self.suggested, strict=True)
        return as_csv([COLUMNS, *((path, "", guess) for path, guess in pairs)])


def labelling_page(
    suggestions: Suggestions,
    addresses: Sequence[str | None],
    shortlists: Sequence[Sequence[int]],
    classes: Sequence[str],
    file_name: str,
) -> str:
    """Cells go to the page already quoted, so that it writes the CSV just as `as_csv` would."""

    def cell(text: str) -> str:
        return as_csv([[text]]).removesuffix("\n")

    images = [
        {"name": Path(path).name, "cell": cell(path), "address": address, "shortlist": shortlist}
        for path, address, shortlist in zip(suggestions.paths, addresses, shortlists, strict=True)
    ]
    # Browsers may share one store among all pages on a disk.
    key = hashlib.sha256(ascii((suggestions.paths, classes)).encode()).hexdigest()
    task = {
        "key": f"sfda-engine {key}",
        "file": file_name,
        "header": ",".join(COLUMNS),
        "classes": [{"name": name, "cell": cell(name)} for name in classes],
        "images": images,
    }
    return render("labelling", title=f"Label {len(images)} images", task=task)

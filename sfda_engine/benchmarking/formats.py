"""A table for the screen, and as Markdown, CSV and LaTeX. Names stay text in each."""

import re
from collections.abc import Iterator
from itertools import groupby

import rich.table
from rich import box
from rich.console import Group

from sfda_engine.benchmarking.table import Line, Table
from sfda_engine.data.tables import as_csv

_LATEX = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "*": "{*}"},
    **{"→": r"$\to$", "±": r"$\pm$"},
}


def as_files(table: Table) -> dict[str, str]:
    return {"md": _markdown(table), "csv": _csv(table), "tex": _latex(table)}


def for_screen(table: Table) -> Group:
    shown = rich.table.Table(box=box.SIMPLE_HEAD, collapse_padding=True, pad_edge=False)
    for position, title in enumerate(_header(table)):
        shown.add_column(title, justify="right" if position else "left", overflow="fold")
    for cells in _body(table):
        shown.add_row(*cells, style="bold" if len(cells) == 1 else None)
    return Group(table.caption, shown, *table.failures)


def _header(table: Table) -> list[str]:
    return ["method", *table.columns, "s/run"]


def _body(table: Table) -> Iterator[list[str]]:
    """A row of one cell is a heading."""
    for guide, lines in groupby(table.lines, lambda line: line.guide):
        if guide:
            yield [f"With the guide {guide}"]
        for line in lines:
            seconds = "" if line.seconds is None else f"{line.seconds:.1f}"
            yield [line.title, *(_figure(line, column) for column in table.columns), seconds]


def _figure(line: Line, column: str) -> str:
    if (score := line.scores.get(column)) is None:
        return "failed" if column in line.scores else ""
    return f"{score.mean:.1f}" + ("" if score.spread is None else f" ± {score.spread:.1f}")


def _markdown(table: Table) -> str:
    def row(cells: list[str]) -> str:
        escaped = [re.sub(r"([\\|*_`<>\[\]&$~])", r"\\\1", cell) for cell in cells]
        if len(cells) == 1:
            escaped = [f"**{escaped[0]}**", *[""] * (len(table.columns) + 1)]
        return f"| {' | '.join(escaped)} |"

    rule = "|---|" + "--:|" * (len(table.columns) + 1)
    return "\n".join([table.caption, "", row(_header(table)), rule, *map(row, _body(table)), ""])


def _csv(table: Table) -> str:
    rows = [
        ["method", "guide", *(c + s for c in table.columns for s in ("", " spread")), "seconds"]
    ]
    for line in table.lines:
        scores = [line.scores.get(column) for column in table.columns]
        figures = [x for s in scores for x in ((s.mean, s.spread) if s else (None, None))]
        numbers = ["" if x is None else f"{x:.2f}" for x in (*figures, line.seconds)]
        rows.append([line.title, line.guide or "", *numbers])
    return as_csv(rows)


def _latex(table: Table) -> str:
    def escaped(text: str) -> str:
        return text.translate(str.maketrans(_LATEX))

    def row(cells: list[str]) -> str:
        if len(cells) == 1:
            return rf"\midrule \multicolumn{{{width}}}{{l}}{{\emph{{{escaped(cells[0])}}}}} \\"
        return " & ".join(map(escaped, cells)) + r" \\"

    width = len(table.columns) + 2
    lines = [
        r"% Needs \usepackage{booktabs}.",
        r"\begin{table}",
        r"\centering",
        rf"\caption{{{escaped(table.caption)}}}",
        rf"\begin{{tabular}}{{l{'r' * (width - 1)}}}",
        *(r"\toprule", row(_header(table)), r"\midrule", *map(row, _body(table)), r"\bottomrule"),
        r"\end{tabular}",
        r"\end{table}",
    ]
    return "\n".join([*lines, ""])

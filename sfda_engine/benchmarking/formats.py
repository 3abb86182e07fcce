"""A table for the screen, and as Markdown, CSV and LaTeX. Names stay text in each."""

import re
from collections.abc import Iterator
from itertools import groupby

import rich.table
from rich import box
from rich.console import Group

from sfda_engine.benchmarking.table import STOPPED, Line, Table
from sfda_engine.data.tables import as_csv

_LATEX = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "*": "{*}"},
    **{"→": r"$\to$", "±": r"$\pm$", "Δ": r"$\Delta$", "τ": r"$\tau$", STOPPED: r"$^\dagger$"},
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
    return ["method", *table.columns, *(["Δ", "p"] if table.against else []), "s/run"]


def _body(table: Table) -> Iterator[list[str]]:
    """A row of one cell is a heading."""
    for (guide, labels), lines in groupby(table.lines, lambda line: (line.guide, line.labels)):
        if helps := [f"the guide {guide}"] * bool(guide) + [labels or ""] * bool(labels):
            yield [f"With {' and '.join(helps)}"]
        for line in lines:
            figures = [_figure(line, column, table.seeds) for column in table.columns]
            test = [_number(line.difference, "+.1f"), _number(line.p_value, ".2g")]
            yield [line.title, *figures, *test * bool(table.against), _number(line.seconds, ".1f")]


def _number(value: float | None, form: str) -> str:
    return "" if value is None else format(value, form)


def _figure(line: Line, column: str, seeds: int | None) -> str:
    if (score := line.scores.get(column)) is None:
        return "failed" if column in line.scores else ""
    spread = "" if score.spread is None else f" ± {score.spread:.1f}"
    fewer = f" (n={score.seeds})" if score.seeds and score.seeds != seeds else ""
    return f"{score.mean:.1f}{spread}{STOPPED * bool(score.stopped)}{fewer}"


def _markdown(table: Table) -> str:
    def escaped_text(text: str) -> str:
        return re.sub(r"([\\|*_`<>\[\]&$~])", r"\\\1", " ".join(text.split()))

    def row(cells: list[str]) -> str:
        escaped = list(map(escaped_text, cells))
        if len(cells) == 1:
            escaped = [f"**{escaped[0]}**", *[""] * (width - 1)]
        return f"| {' | '.join(escaped)} |"

    width = len(_header(table))
    rule = "|---|" + "--:|" * (width - 1)
    return "\n".join(
        [escaped_text(table.caption), "", row(_header(table)), rule, *map(row, _body(table)), ""]
    )


def _csv(table: Table) -> str:
    def each(*suffixes: str) -> list[str]:
        return [column + suffix for column in table.columns for suffix in suffixes]

    header = ["method", "guide", *each("", " spread"), "seconds", "labels", "difference", "p"]
    rows = [[*header, *each(" stopped", " seeds")]]
    for line in table.lines:
        scores = [line.scores.get(column) for column in table.columns]
        figures = [x for s in scores for x in ((s.mean, s.spread) if s else (None, None))]
        counts = [x for s in scores for x in ((s.stopped, s.seeds) if s else (None, None))]
        cells = [
            line.title,
            line.guide or "",
            *(_number(x, ".2f") for x in (*figures, line.seconds)),
        ]
        cells += [line.labels or "", _number(line.difference, ".2f"), _number(line.p_value, ".3g")]
        rows.append([*cells, *(_number(count, "d") for count in counts)])
    return as_csv(rows)


def _latex(table: Table) -> str:
    def escaped(text: str) -> str:
        return text.translate(str.maketrans(_LATEX))

    def row(cells: list[str]) -> str:
        if len(cells) == 1:
            return rf"\midrule \multicolumn{{{width}}}{{l}}{{\emph{{{escaped(cells[0])}}}}} \\"
        return " & ".join(map(escaped, cells)) + r" \\"

    width = len(_header(table))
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

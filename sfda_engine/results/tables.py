"""The plan and the result, as they appear on the screen."""

from collections.abc import Sequence

from rich import box
from rich.console import Group
from rich.table import Table

from sfda_engine.files import short_paths
from sfda_engine.model.storage import WORSE
from sfda_engine.plugin.planning import Planned
from sfda_engine.progress import Reporter, duration
from sfda_engine.results.summary import Result


def plan_table(
    facts: Sequence[tuple[str, str]],
    plan: Sequence[Planned],
    first_pass: float,
    seconds: Sequence[float],
    budget: float | None,
) -> Group:
    heading = Table.grid(padding=(0, 2))
    heading.add_column(style="bold", no_wrap=True)
    heading.add_column(overflow="fold")
    for name, fact in facts:
        heading.add_row(name, fact)
    columns = ("stage", "plugins", "depth", "epochs", "batch", "rate", "time")
    stages = Table(*columns, box=box.SIMPLE_HEAD)
    for planned, time in zip(plan, seconds, strict=True):
        stage = planned.stage
        recipe = (stage.depth, stage.epochs, stage.batch_size, stage.learning_rate)
        when = duration(time) + ", if needed" * stage.optional
        stages.add_row(stage.name, " ".join(planned.plugins), *map(str, recipe), when)
    sure = sum(time for p, time in zip(plan, seconds, strict=True) if not p.stage.optional)
    total = f"Estimated time: about {duration(max(1, first_pass + sure))}"
    if any(planned.stage.optional for planned in plan):
        total += f", or {duration(max(1, first_pass + sum(seconds)))} if every stage is needed"
    total += f". The budget is {duration(budget)}." if budget else "."
    return Group("Plan", heading, *([stages] if plan else []), total)


def result_rows(result: Result) -> list[tuple[str, str, str]]:
    """Name, before and after. Only a figure that rests on true labels is called accuracy."""
    pairs = {
        f"accuracy on {result.scored_on} (%)": (result.accuracy_before, result.accuracy_after),
        "mean class accuracy (%)": (
            result.mean_class_accuracy_before,
            result.mean_class_accuracy_after,
        ),
        "mean confidence (%)": tuple(
            None if x is None else 100 * x
            for x in (result.confidence_before, result.confidence_after)
        ),
        "labels changed (%)": (None, result.changed_share),
    }
    names = short_paths([each["name"] for each in result.evals])
    for number, each in enumerate(result.evals[1:], start=2):
        title = f"accuracy on eval {number}, {names[each['name']]} (%)"
        pairs[title] = each["accuracy_before"], each["accuracy_after"]
    for stage in result.stages if len(result.stages) > 1 else ():
        pairs[f"accuracy after {stage['name']} (%)"] = (None, stage["accuracy"])
    pairs["online accuracy on target (%)"] = (None, result.online_accuracy)
    pairs["the guide's own accuracy on target (%)"] = (None, result.guide_accuracy)
    pairs["accuracy on held-out source (%)"] = (
        (result.source_accuracy, None) if result.images else (None, result.source_accuracy)
    )
    return [
        (name, "" if before is None else f"{before:.1f}", "" if after is None else f"{after:.1f}")
        for name, (before, after) in pairs.items()
        if (before, after) != (None, None)
    ]


def change_in_words(result: Result) -> str:
    change = result.change
    if change is None:
        return "With no labels, the gain is unknown. Check it with a few dozen, through --eval."
    reading = (
        "better" if change["low"] > 0 else "worse" if change["high"] < 0 else "too close to call"
    )
    return (
        f"Accuracy changed by {change['points']:+.1f} points on {change['images']:,.0f} labelled "
        f"images (95% interval {change['low']:+.1f} to {change['high']:+.1f}): {reading}."
    )


def show_result(result: Result, reporter: Reporter) -> None:
    table = Table("", box=box.SIMPLE_HEAD)
    table.add_column("before", justify="right")
    table.add_column("after", justify="right")
    for row in result_rows(result):
        table.add_row(*row)
    reporter.conclude(table)
    style = {"adapted": "green", "trained": "green", WORSE: "red"}.get(result.verdict, "yellow")
    reporter.conclude(f"Verdict: {result.verdict}. {result.reason}", style)
    if result.guide:
        reporter.conclude(f"The guide {result.guide} helped. The saved model does not need it.")
    if result.labeled_images:
        reporter.conclude(f"{result.labeled_images:,} labelled images helped, and do not score.")
    if result.images:
        reporter.conclude(change_in_words(result))
    if result.skipped:
        reporter.conclude(f"Files skipped: {result.skipped_count}; see summary.json.")
    reporter.conclude(f"Saved in {result.folder}, after {duration(result.seconds['total'])}.")

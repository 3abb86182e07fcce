"""What a job tells the user while it works: live bars on a terminal, plain lines elsewhere."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console, RenderableType
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Column

Advance = Callable[[int, str], None]
"""Called with the number of images just done and a line of detail."""

_SECONDS_BETWEEN_PLAIN_LINES = 20


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def plain_console(*, stderr: bool = False, quiet: bool = False) -> Console:
    """A console that never reads users' names as markup, nor wraps a log's lines."""
    console = Console(stderr=stderr, quiet=quiet, markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 160
    return console


class Reporter:
    def __init__(self, quiet: bool = False) -> None:
        self.quiet = quiet
        self._console = plain_console(stderr=True, quiet=quiet)
        self._results = plain_console(quiet=quiet)

    def conclude(self, message: RenderableType, style: str | None = None) -> None:
        """Results go to stdout, and all else to stderr."""
        with self._results.capture() as captured:
            self._results.print(message, style=style, soft_wrap=isinstance(message, str))
        if not self.quiet:  # A name that the terminal cannot show must not end a finished run.
            encoding = self._results.encoding
            print(captured.get().encode(encoding, "replace").decode(encoding), end="", flush=True)

    def say(self, message: RenderableType, style: str | None = None) -> None:
        self._console.print(message, style=style, soft_wrap=isinstance(message, str))

    @contextmanager
    def task(self, name: str, images: int) -> Iterator[Advance]:
        """Show the rate and the time left while `images` are worked through."""
        live = self._console.is_terminal and not self._console.quiet
        bar = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(12),
            TimeRemainingColumn(),
            TextColumn("{task.fields[detail]}", markup=False, table_column=Column(ratio=1)),
            console=self._console,
            transient=True,
            disable=not live,
            refresh_per_second=2,
        )
        task = bar.add_task(name, total=images, detail="")
        started = printed = time.perf_counter()
        done = 0

        def advance(count: int, detail: str) -> None:
            nonlocal done, printed
            done += count
            now = time.perf_counter()
            rate = max(done, 1) / max(now - started, 1e-6)
            detail = f"{rate:,.0f} images/s  {detail}".rstrip()
            if live:
                bar.update(task, completed=done, detail=detail)
            elif now - printed > _SECONDS_BETWEEN_PLAIN_LINES:
                printed = now
                left = duration(max(images - done, 0) / rate)
                self.say(f"{name}: {done / images:.0%}, {left} left, {detail}")

        if live:
            bar.start()
        try:
            yield advance
        finally:
            if live:
                bar.stop()


class Notes:
    """The choices that a run tells its user of: as it makes them, and again in its `reason`."""

    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter
        self.said: list[str] = []

    def say(self, note: str) -> None:
        self.said.append(note)
        self._reporter.say(note, "bold")

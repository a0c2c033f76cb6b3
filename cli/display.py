"""Show a run as it goes, on standard error: a bar in a terminal, plain lines in a log."""

import shlex
import time
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from datetime import timedelta
from functools import cache
from typing import TYPE_CHECKING, Any, Self

from slidewise.engine.core.progress import Observer
from slidewise.engine.core.text import printable
from slidewise.engine.store.records import Record

if TYPE_CHECKING:
    from rich.console import Console

    from slidewise.engine.pipeline.report import Report
    from slidewise.engine.pipeline.survey import Survey
    from slidewise.engine.training.runs.report import Run

LOG_EVERY_S = 30
LOGGED_VALUES = {
    "epoch": ", epoch {:.1f}",
    "loss": ", loss {:.3f}",
    "rank": ", rank {:.0f}",
    "knn": ", kNN {:.3f}",
    "tiles_per_s": ", {:,.0f} tiles/s",
}


@cache
def _console(stderr: bool) -> "Console":
    """Rich is imported when first needed: a quick command that has nothing to warn of does without it."""
    from rich.console import Console

    return Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=stderr)


def out() -> "Console":
    """Standard output."""
    return _console(stderr=False)


def err() -> "Console":
    """Standard error."""
    return _console(stderr=True)


def note(text: str) -> None:
    """Print a line on standard error."""
    err().print(printable(text))


def warn(*texts: str) -> None:
    """The word stays in a log, where the colour does not."""
    for text in texts:
        err().print(printable(f"Warning: {text}"), style="yellow")


def alarm(text: str) -> None:
    """Print a line in red on standard error."""
    err().print(printable(text), style="red")


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Aligned, with nothing cut or wrapped, so that it can be searched line by line."""
    lines = [list(headers), *([printable("" if cell is None else str(cell)) for cell in row] for row in rows)]
    widths = [max(len(line[column]) for line in lines) for column in range(len(headers))]
    for line in lines:
        print("  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)).rstrip())


def print_scores(headers: Sequence[str], lines: Mapping[tuple[str, ...], Sequence[Any]]) -> None:
    """A report's first table: each line's names, then its scores."""
    from slidewise.probes.report.summary import score_text

    print_table(headers, ([*names, *map(score_text, cells)] for names, cells in lines.items()))


def tally(records: Sequence[Record]) -> str:
    """How many slides have each status: `3 done, 1 failed`."""
    counts = Counter(record.status for record in records)
    return ", ".join(
        f"{counts[status]:,} {status}" for status in ("done", "empty", "failed", "pending") if counts[status]
    )


class Display(Observer):
    """Shows a command's notes, warnings and progress."""

    def __init__(self) -> None:
        from rich.progress import BarColumn, Progress, TextColumn

        columns = (BarColumn(24), TextColumn("{task.description}"))
        self._bar = Progress(*columns, console=err(), transient=True, disable=not err().is_terminal)
        self._task = self._bar.add_task("starting", total=None)
        self._began_at = 0.0
        self._logged_at = 0.0
        self._first_step = 0
        self._first_step_at = 0.0
        self._last_step = -1

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.live.stop()

    def note(self, message: str) -> None:
        note(message)

    def warn(self, warning: str) -> None:
        warn(warning)

    def settled(self, record: Record) -> None:
        if record.status != "done":
            err().print(
                printable(f"{record.id}: {record.status}: {record.reason}"),
                style="red" if record.status == "failed" else "yellow",
            )
        elif record.dropped:
            err().print(printable(f"{record.id}: {record.doubts[-1]}"), style="yellow")

    def progress(self, tiles: int, slides: int, total_slides: int, fraction: float) -> None:
        now = time.monotonic()
        self._began_at = self._began_at or now
        elapsed = now - self._began_at
        line = f"{slides:,}/{total_slides:,} slides, {tiles:,} tiles"
        if tiles and fraction and elapsed:
            left = timedelta(seconds=round(elapsed * (1 - fraction) / fraction))
            line += f", {tiles / elapsed:,.0f} tiles/s, {left} left"
        self._show(line, fraction)

    def stepped(self, done: int, steps: int, latest: Mapping[str, float] | None) -> None:
        now = time.monotonic()
        if done != self._last_step + 1 or done == 1:  # a run has begun, or been resumed
            self._first_step = done
            self._first_step_at = now
        self._last_step = done
        line = f"step {done:,}/{steps:,}"
        if latest:
            line += "".join(form.format(latest[key]) for key, form in LOGGED_VALUES.items() if key in latest)
        if done > self._first_step:
            seconds_per_step = (now - self._first_step_at) / (done - self._first_step)
            left = timedelta(seconds=round(seconds_per_step * (steps - done)))
            line += f", {left} left"
        self._show(line, done / steps)

    def _show(self, line: str, fraction: float) -> None:
        now = time.monotonic()
        self._logged_at = self._logged_at or now
        self._bar.update(self._task, description=line, completed=fraction, total=1)
        if not err().is_terminal and now - self._logged_at >= LOG_EVERY_S:
            self._logged_at = now
            err().print(line)


def print_report(report: "Report") -> None:
    """Sum up a run of `embed`: what was done, how fast, and where the time went."""
    earlier = f" ({report.already_done:,} by an earlier run)" if report.already_done else ""
    out().print(printable(f"{tally(report.records) or 'Nothing to do'}{earlier}: {report.store.root}"))
    if report.tiles:
        out().print(
            f"{report.tiles:,} tiles in {report.seconds:.1f} s on the {'GPU' if report.device == 'cuda' else 'CPU'}: "
            f"{report.tiles_per_s:,.1f} tiles/s, after {report.start_up_s:.1f} s of start-up."
        )
    total = sum(report.stage_seconds.values())
    if report.tiles and total:
        shares = ", ".join(f"{stage} {seconds / total:.0%}" for stage, seconds in report.stage_seconds.items())
        out().print(f"Time: {shares}. The limit was {report.limit}.")


def print_run(run: "Run") -> None:
    """Sum up a run of `train`, and say how to use its snapshot."""
    if run.damaged:
        warn(f"{len(run.damaged):,} unreadable tile(s) were passed over, such as {run.damaged[0]}")
    if run.collapsed:
        alarm(f"The run has COLLAPSED: {run.collapsed}. Its last snapshots are of no use.")
    left_out = f" ({len(run.failed):,} slide(s) failed and were left out)" if run.failed else ""
    first = run.history[0]["loss"]
    last = run.history[-1]["loss"]
    out().print(printable(f"Trained on {run.tiles:,} tiles{left_out}; the loss went from {first:.3f} to {last:.3f}."))
    out().print(printable(run.verdict.text), style="red" if run.verdict.helped is False else None)
    out().print(printable(f"Curves: {run.root / 'curves.png'}. To use it: --encoder {shlex.quote(run.encoder)}"))


def print_surveys(surveys: Sequence["Survey"]) -> None:
    """The table of `inspect`, and its totals."""
    from rich.filesize import decimal

    def row(survey: "Survey") -> tuple[object, ...]:
        size = survey.width and f"{survey.width} x {survey.height}"
        scale = survey.mpp and " x ".join(dict.fromkeys(f"{mpp:.3g}" for mpp in survey.mpp))
        origin = survey.stated_scale if survey.mpp_source == "file" else survey.mpp_source
        tiles = None if survey.problem else f"{'' if survey.tiles_exact else 'up to '}{survey.tiles:,}"
        notes = f"FAILS: {survey.problem}" if survey.problem else "; ".join(survey.doubts)
        return survey.id, survey.format, size, scale, origin, tiles, notes

    print_table(("id", "format", "pixels", "µm/px", "scale from", "tiles", "problems"), map(row, surveys))
    failing = sum(bool(survey.problem) for survey in surveys)
    tiles = sum(survey.tiles for survey in surveys)
    disk = decimal(sum(survey.bytes for survey in surveys))
    print(f"{len(surveys) - failing:,} can be embedded, {failing:,} cannot: about {tiles:,} tiles, {disk} on disk.")

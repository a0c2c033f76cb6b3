"""The report's page: what was split and how, then a section for each probe."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from slidewise.engine.slides.supervised import SlideReader
from slidewise.probes.report import figures, summary
from slidewise.probes.report.gallery import gallery
from slidewise.probes.report.markup import Html, image, join, page, table, tag
from slidewise.probes.scoring.results import Result, Row

FIGURES = "figures"
FEW_ENCODERS = 4  # beyond this, pairs are shown against the best only, and each encoder's pictures fold away
FOOTER = tag("p", tag("small", "Made by Slidewise. For research, not for diagnosis."))


class Figures(dict[str, bytes]):
    """The files of a page's figures, by their paths in its folder."""

    def add(self, name: str, draw: Callable[..., Any], *arguments: Any) -> Html:
        """Keep the files of the figure that `draw(*arguments)` makes, and return it as an image for the page."""
        stem = f"{FIGURES}/" + re.sub(r"[^\w.-]+", "_", name)[:60]
        if f"{stem}.svg".lower() in map(str.lower, self):
            stem += f"-{len(self)}"
        files = figures.render(draw, *arguments)
        self.update({f"{stem}.{suffix}": content for suffix, content in files.items()})
        return image(files["svg"], "svg+xml", name)


def report_page(results: Sequence[Result], drawn: Figures, examples: int) -> bytes:
    """The page of some probes' results. Its figures are added to `drawn`."""
    splits, warnings = summary.statements(results)
    return page(
        "Embedding report",
        *(tag("p", text, style="split") for text in splits),
        *(tag("p", text, style="warning") for text in warnings),
        class_table(results[0]),
        *(part for result in results for part in section(result, drawn, examples)),
        FOOTER,
    )


def section(result: Result, drawn: Figures, examples: int) -> Iterator[Html]:
    """One probe's method, scores and figures."""
    yield tag("h2", summary.TITLES[result.probe])
    yield tag("p", result.method, f" Back end: {result.details['backend']}.")
    if result.probe == "linear":
        caption = "Bands are 95% intervals over the draws."
        yield tag("figure", drawn.add("linear-accuracy", figures.accuracy_curves, result), tag("small", caption))
        for encoder, best in result.details["marginal_benefit"].items():
            yield tag("p", f"{encoder} gains most for each label on the step to {summary.percent(best['fraction'])}.")
    if result.rows:
        yield from score_tables(result)
    if result.confusions:
        yield tag("h3", f"Confusion{_at_largest(result)}")
        yield tag("p", "Shares of each true class, over all draws or folds.")
        for encoder, counts in result.confusions.items():
            name = f"{result.probe}-confusion-{encoder}"
            yield drawn.add(name, figures.confusion_matrix, counts, result.dataset.labels.names, encoder)
    if examples and result.dataset.places:
        with SlideReader() as reader:
            for encoder, found in result.neighbours.items():
                pictures = gallery(result.dataset, found, examples, reader)
                yield folded(result, f"Queries and their nearest tiles: {encoder}", pictures)
    for encoder, layout in result.layouts.items():
        data = result.dataset.take(layout.rows)
        source = ("slide", data.slides) if data.slides.names else ("patient", data.patients)
        columns = dict([("class", data.labels), source if source[1].names else ("split", data.splits)])
        columns = {name: column for name, column in columns.items() if column.names} or {"tile": data.labels}
        yield tag("figure", drawn.add(f"tsne-{encoder}", figures.tsne_maps, layout.points, columns, encoder))


def class_table(result: Result) -> Html:
    """How many tiles, slides and patients each class has."""
    data = result.dataset
    ids = {name: column for name, column in (("Slides", data.slides), ("Patients", data.patients)) if column.names}
    lines = []
    for name in data.labels.names:
        rows = data.labels.rows(name)
        counts = [len(rows), *(np.count_nonzero(np.unique(column.codes[rows]) >= 0) for column in ids.values())]
        lines.append([name, *(f"{count:,}" for count in counts)])
    return table(["Class", "Tiles", *ids], lines) if lines else Html()


def score_tables(result: Result, things: str = "tiles") -> Iterator[Html]:
    """The scores, the differences between encoders, and the scores by class. `things` names what was scored."""
    metrics = summary.headline_metrics(result)
    yield grid_table(summary.headline(result))
    over = " or ".join(dict.fromkeys(row.value.over for row in result.rows if row.value.over))
    notes = [f"Small figures are 95% intervals over {over}." if over else "There is too little data for intervals."]
    if any(row.value.sd is not None for row in result.rows):
        notes.append("± is the SD. Draws and folds reuse the same data, so their intervals show only that variation.")
    if any(row.value.over == "tiles" for row in result.rows):
        notes.append("An interval over tiles (no ±) is too narrow where tiles share a patient.")
    strict = "mMV counts a strict majority; its plurality reading counts the commonest class."
    yield tag("p", " ".join([*notes, strict if result.neighbours else "F1 and AUC are means over the classes."]))
    if differences := result.differences:
        yield tag("h3", "Paired differences")
        caveat = " An interval over draws or folds does not show that one encoder is better on new patients."
        yield tag(
            "p",
            f"On the same {things}. Bold: the interval excludes zero, with no correction for the many comparisons.",
            caveat if any(row.value.sd is not None for row in differences) else "",
        )
        if len(result.dataset.features) > FEW_ENCODERS:
            last = [row for row in _last(result) if (row.metric, row.label) == (metrics[0], None)]
            best = max(last, key=lambda row: row.value.mean).encoder
            differences = [row for row in differences if best in (row.encoder, row.minus)]
            yield tag("p", f"Only the pairs with {best}, which scores highest, are shown. results.json has them all.")
        yield grid_table(summary.grid(differences, metrics))
    yield tag("h3", f"By class{_at_largest(result)}")
    by_class = sorted((row for row in _last(result) if row.label), key=lambda row: row.label or "")
    yield grid_table(summary.grid(by_class, metrics if result.neighbours else summary.CLASS_METRICS))


def _last(result: Result) -> list[Row]:
    """The rows of the largest fraction, or all where there are no fractions."""
    return [row for row in result.rows if row.fraction == result.rows[-1].fraction]


def _at_largest(result: Result) -> str:
    fraction = result.rows[-1].fraction
    return "" if fraction is None else f", with {summary.percent(fraction)} of the labels"


def grid_table(grid: summary.Grid) -> Html:
    """A grid of scores as a table."""
    headers, lines = grid
    return table(headers, ([*names, *map(cell, cells)] for names, cells in lines.items()))


def cell(row: Row | None) -> Html:
    """A score with its interval below it. A difference is bold where its interval excludes zero."""
    text = summary.score_text(row)
    if row is None or row.converged is False or row.value.ci95 is None:
        return join([text])
    low, high = row.value.ci95
    clear = row.minus is not None and low * high > 0
    if row.minus is None:
        low, high = max(low, 0), min(high, 1)
    return join([tag("b", text) if clear else text, tag("small", f"{low:.3f} to {high:.3f}")])


def folded(result: Result, title: str, content: Html) -> Html:
    """One encoder's content under a heading, folded away where there are many encoders."""
    if len(result.dataset.features) > FEW_ENCODERS:
        return tag("details", tag("summary", title), content)
    return join([tag("h3", title), content])

"""The report's page: its opening, then a section for each probe."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from slidewise.engine.slides.supervised import SlideReader
from slidewise.probes.report import summary
from slidewise.probes.report.gallery import gallery
from slidewise.probes.report.markup import Html, folding, image, join, page, table, tag
from slidewise.probes.report.opening import Opening
from slidewise.probes.scoring.metrics import positive_class
from slidewise.probes.scoring.results import Result, Row
from slidewise.probes.scoring.sites import MAX_SITES

FIGURES = "figures"
FEW_ENCODERS = 4  # beyond this, pairs are shown against the best only, and each encoder's pictures fold away
FEW_SITE_LINES = 12  # a longer table of sites folds away
CALIBRATION = "On the dotted line, a probability comes true as often as it says. Larger dots hold more predictions."
FOOTER = tag("p", tag("small", "Made by Slidewise. For research, not for diagnosis."))


class Figures(dict[str, bytes]):
    """The files of a page's figures, by their paths in its folder."""

    def add(self, name: str, draw: Callable[..., Any], *arguments: Any) -> Html:
        """Keep the files of the figure that `draw(*arguments)` makes, and return it as an image for the page."""
        from slidewise.probes.report.figures import render  # Matplotlib, which a page without figures is spared

        stem = f"{FIGURES}/" + re.sub(r"[^\w.-]+", "_", name)[:60]
        if f"{stem}.svg".lower() in map(str.lower, self):
            stem += f"-{len(self)}"
        files = render(draw, *arguments)
        self.update({f"{stem}.{suffix}": content for suffix, content in files.items()})
        return image(files["svg"], "svg+xml", name)


def report_page(results: Sequence[Result], opening: Opening, drawn: Figures, examples: int) -> bytes:
    """The page of some probes' results. Its figures are added to `drawn`."""
    return page(
        "Embedding report",
        opening.html(),
        class_table(results[0]),
        *(part for result in results for part in section(result, drawn, examples)),
        FOOTER,
    )


def section(result: Result, drawn: Figures, examples: int) -> Iterator[Html]:
    """One probe's method, scores and figures."""
    yield tag("h2", summary.heading(result))
    yield tag("p", result.method, f" Back end: {result.details['backend']}.")
    if result.probe == "linear":
        from slidewise.probes.report.figures import accuracy_curves

        has_bands = any(row.value.ci95 for row in result.find("accuracy"))
        caption = "Bands are the 95% intervals of the table below." if has_bands else ""
        yield tag("figure", drawn.add("linear-accuracy", accuracy_curves, result), tag("small", caption))
        for encoder, best in result.details["marginal_benefit"].items():
            yield tag("p", f"{encoder} gains most for each label on the step to {summary.percent(best['fraction'])}.")
    if result.rows:
        yield from score_tables(result, result.things)
    if result.confusions:
        from slidewise.probes.report.figures import confusion_matrix

        yield tag("h3", f"Confusion{_at_largest(result)}")
        yield tag("p", "Shares of each true class, over all draws or folds.")
        for encoder, counts in result.confusions.items():
            name = f"{result.probe}-confusion-{encoder}"
            yield drawn.add(name, confusion_matrix, counts, result.dataset.labels.names, encoder)
    yield from calibration(result, drawn)
    if examples and result.dataset.places:
        with SlideReader() as reader:
            for encoder, found in result.neighbours.items():
                pictures = gallery(result.dataset, found, examples, reader)
                yield folded(result, f"Queries and their nearest tiles: {encoder}", pictures)
    for encoder, layout in result.layouts.items():
        from slidewise.probes.report.figures import tsne_maps

        data = result.dataset.take(layout.rows)
        source = ("slide", data.slides) if data.slides.names else ("patient", data.patients)
        columns = dict([("class", data.labels), source if source[1].names else ("split", data.splits)])
        columns = {name: column for name, column in columns.items() if column.names} or {"tile": data.labels}
        yield tag("figure", drawn.add(f"tsne-{encoder}", tsne_maps, layout.points, columns, encoder))


def class_table(result: Result) -> Html:
    """How many tiles, slides and patients each class has."""
    data = result.dataset
    ids = {name: column for name, column in (("Slides", data.slides), ("Patients", data.patients)) if column.names}
    ids.pop(result.things.capitalize(), None)
    lines = []
    for name in data.labels.names:
        rows = data.labels.rows(name)
        counts = [len(rows), *(np.count_nonzero(np.unique(column.codes[rows]) >= 0) for column in ids.values())]
        lines.append([name, *(f"{count:,}" for count in counts)])
    return table(["Class", result.things.capitalize(), *ids], lines) if lines else Html()


def score_tables(result: Result, things: str = "tiles") -> Iterator[Html]:
    """The scores, the differences between encoders, and the scores by class and by site. `things` were scored."""
    metrics = summary.headline_metrics(result)
    yield grid_table(summary.headline(result))
    notes = [result.pooling, *interval_notes(result.rows), *metric_notes(metrics, result.dataset.labels.names)]
    yield tag("p", " ".join(filter(None, notes)))
    if result.differences:
        yield from _differences(result, metrics, things)
    by_class = sorted((row for row in result.last_rows if row.label), key=lambda row: row.label or "")
    if by_class:
        yield tag("h3", f"By class{_at_largest(result)}")
        yield grid_table(summary.grid(by_class, metrics if result.probe == "retrieval" else summary.CLASS_METRICS))
    if result.by_site:
        yield site_table(result.by_site, metrics, len(result.dataset.sites.names))


def scoring_notes(result: Result) -> list[str]:
    """How a result's scores were pooled and are to be read, for a page that keeps only its rows."""
    return [result.pooling, *metric_notes(summary.headline_metrics(result), result.dataset.labels.names)]


def interval_notes(rows: Sequence[Row]) -> list[str]:
    """Sentences that explain the small figures of a table of these rows."""
    estimates = [row.value for row in rows if row.value.ci95]
    if not estimates:
        return ["There is too little data for intervals."]
    over = estimates[0].over
    notes = [f"Small figures are 95% intervals from resampling the {over}."]
    if any(value.mean == 1 for value in estimates):
        notes.append("The lower bound of a perfect score is an exact one.")
    if any(row.value.sd is not None for row in rows):
        notes.append("SD is the standard deviation over the draws or folds.")
    if over != "patients":
        notes.append(f"The intervals are too narrow if {over} share a patient.")
    return notes


def metric_notes(metrics: Sequence[str], classes: Sequence[str]) -> Iterator[str]:
    """Sentences that say how the columns of a table of these metrics are to be read."""
    positive = positive_class(classes)
    if "sensitivity" in metrics and positive is not None:
        yield f"AUPRC, sensitivity and specificity take {classes[positive]} as the positive class."
        yield "F1 is the mean over the two classes."
    elif "auprc" in metrics:
        yield "All scores but accuracy are means over the classes, each against the rest."
    if any(metric.startswith("mmv") for metric in metrics):
        yield "mMV counts a strict majority; its plurality reading counts the commonest class."
    if any(metric.startswith(summary.SITE_ONLY) for metric in metrics):
        yield "A site-only score predicts each patient from the other patients of the same site, without any image."


def _differences(result: Result, metrics: Sequence[str], things: str) -> Iterator[Html]:
    differences = result.differences
    yield tag("h3", "Paired differences")
    yield tag(
        "p",
        f"On the same {things} and the same resamples. Bold: the interval excludes zero, with no correction for the "
        "many comparisons.",
    )
    if len(result.names) > FEW_ENCODERS:
        last = [row for row in result.last_rows if (row.metric, row.label) == (metrics[0], None)]
        best = max(last or result.last_rows, key=lambda row: row.value.mean).name
        differences = [row for row in differences if best in (row.name, row.minus_name)]
        yield tag("p", f"Only the pairs with {best}, which scores highest, are shown. results.json has them all.")
    yield grid_table(summary.grid(differences, metrics))


def site_table(rows: Sequence[Row], metrics: Sequence[str], site_count: int) -> Html:
    """The scores within each site, under their heading. `site_count` is how many sites the cohort has."""
    headers, lines = summary.grid(sorted(rows, key=lambda row: row.site or ""), metrics)
    counts = {(row.site, row.name): row.value.n for row in rows}
    listing = table(
        [*headers[:2], str(rows[0].value.over).capitalize(), *headers[2:]],
        ([*names, f"{counts[names[0], names[1]]:,}", *map(cell, cells)] for names, cells in lines.items()),
    )
    note = "A site's predictions from all folds or draws are scored together, which can itself lower a score a little."
    note += " A score that falls far within every site may owe something to the site."
    if site_count > MAX_SITES:
        note += f" These are the {MAX_SITES} largest of {site_count:,} sites."
    if len(lines) > FEW_SITE_LINES:
        return folding("By site", tag("p", note), listing)
    return join([tag("h3", "By site"), tag("p", note), listing])


def calibration(result: Result, drawn: Figures) -> Iterator[Html]:
    """The calibration plot of all encoders, where the models give probabilities."""
    if result.calibrations:
        from slidewise.probes.report.calibration import calibration_curves

        yield tag("h3", f"Calibration{_at_largest(result)}")
        picture = drawn.add(f"{result.probe}-calibration", calibration_curves, result.calibrations)
        yield tag("figure", picture, tag("figcaption", CALIBRATION))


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
    if row is None or row.converged is False:
        return join([text])
    parts = [tag("b", text) if row.minus is not None and summary.excludes_zero(row) else text]
    if row.value.ci95:
        parts.append(tag("small", "{:.3f} to {:.3f}".format(*row.value.ci95)))
    if row.value.sd is not None:
        parts.append(tag("small", f"SD {row.value.sd:.3f}"))
    return join(parts)


def folded(result: Result, title: str, content: Html) -> Html:
    """One encoder's content under a heading, folded away where there are many encoders."""
    if len(result.names) > FEW_ENCODERS:
        return folding(title, content)
    return join([tag("h3", title), content])

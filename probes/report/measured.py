"""The parts of a page that show predicted survival or values: Kaplan-Meier curves, and scatter plots."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from slidewise.probes.cohort.table import Cohort
from slidewise.probes.report.conclusions import conclusion
from slidewise.probes.report.figures import COLOURS, VECTOR_POINTS, legend, short
from slidewise.probes.report.markup import Html, join, tag
from slidewise.probes.report.sections import Figures
from slidewise.probes.scoring.measured import Answers
from slidewise.probes.scoring.results import Result
from slidewise.probes.scoring.survival import at_risk, kaplan_meier

SMALLEST_P = 0.0001
MARKED_PATIENTS = 1000  # in a larger group, the marks of censoring would hide the curve
CAPTIONS = {
    "survival": "Kaplan-Meier curves, with 95% bands and a tick where follow-up ends without the event. A risk is high "
    "if it is above the median of the patients that the model was trained on.",
    "value": "Each dot is a patient, or a slide where no patient is known. On the dotted line the prediction is exact.",
}


def answers_figure(result: Result, name: str, answers: Answers, drawn: Figures) -> Html:
    """The figure of one model's answers, with what its risk groups show."""
    cohort = result.dataset
    if cohort.target_kind == "value":
        return drawn.add(f"{result.probe}-scatter-{name}", scatter_plot, cohort, answers, name)
    picture = drawn.add(f"{result.probe}-survival-{name}", survival_curves, cohort, answers, name)
    return join([tag("p", risk_groups_text(result.details["risk_groups"][name])), picture])


def findings(result: Result) -> list[str]:
    """The conclusion and, for survival, how the risk groups of the model with the highest C-index differ."""
    found = list(filter(None, [conclusion(result)]))
    rows = result.find("c_index")
    if not rows:
        return found
    best = max(rows, key=lambda row: row.value.mean).name
    text = risk_groups_text(result.details["risk_groups"][best])
    return [*found, f"{best}: {text}" if len(rows) > 1 else text]


def risk_groups_text(groups: Mapping[str, Any]) -> str:
    """The events in each risk group, the hazard ratio and the log-rank test."""
    high = groups["high"]
    low = groups["low"]
    text = f"The event was seen in {high['events']:,} of {high['n']:,} at high risk, and in "
    text += f"{low['events']:,} of {low['n']:,} at low risk"
    tests = []
    if groups["hazard_ratio"]:
        least, most = groups["hazard_ratio_ci95"]
        tests.append(f"hazard ratio {groups['hazard_ratio']:.2f} (95% interval {least:.2f} to {most:.2f})")
    if groups["log_rank_p"] is not None:
        p = groups["log_rank_p"]
        tests.append(f"log-rank p < {SMALLEST_P}" if p < SMALLEST_P else f"log-rank p = {p:.2g}")
    return f"{text}: {', '.join(tests)}." if tests else f"{text}, so the groups cannot be compared."


def survival_curves(cohort: Cohort, answers: Answers, title: str) -> Figure:
    """A Kaplan-Meier curve for each risk group, above the numbers of patients who are still followed."""
    assert cohort.values is not None and cohort.events is not None and answers.is_high is not None
    figure = Figure((4.4, 3.9))
    axes, counts = figure.subplots(2, height_ratios=(6, 1), gridspec_kw={"hspace": 0.55})
    end = cohort.values[answers.rows].max() or 1
    ticks = np.array([tick for tick in MaxNLocator(5).tick_values(0, end) if tick <= end])
    groups = {"Low risk": answers.rows[~answers.is_high], "High risk": answers.rows[answers.is_high]}
    handles = {}
    for line, (name, rows) in enumerate(groups.items()):
        colour = COLOURS[line]
        for tick, count in zip(ticks, at_risk(cohort.values[rows], ticks), strict=True):
            counts.text(tick, line, f"{count:,}", ha="center", va="center", color=colour, size=8)
        if not len(rows):
            continue
        curve = kaplan_meier(cohort.values[rows], cohort.events[rows])
        times = np.append(0, curve.times)
        (handles[name],) = axes.step(times, np.append(1, curve.survival), where="post", color=colour, linewidth=1.4)
        band = np.append(1, curve.low), np.append(1, curve.high)
        axes.fill_between(times, *band, step="post", color=colour, alpha=0.15, linewidth=0)
        if len(rows) <= MARKED_PATIENTS:
            marks = curve.times[curve.censored], curve.survival[curve.censored]
            axes.plot(*marks, "|", color=colour, markersize=5, markeredgewidth=0.7)
    limits = (-0.05 * end, 1.03 * end)
    axes.set(xlim=limits, xticks=ticks, ylim=(0, 1.03), ylabel="Share without the event", title=short(title))
    column = (cohort.target or "time").partition(" and ")[0]
    axes.set_xlabel("Time" if column.casefold() == "time" else f"Time ({short(column)})")
    legend(axes, list(handles.values()), list(handles), loc="upper left", bbox_to_anchor=(1.02, 1))
    counts.set(xlim=limits, xticks=[], ylim=(1.5, -0.5))
    counts.set_yticks([0, 1], list(groups), size=8)
    counts.set_title("Number still followed", loc="left", size=8)
    counts.tick_params(length=0)
    counts.spines[:].set_visible(False)
    return figure


def scatter_plot(cohort: Cohort, answers: Answers, title: str) -> Figure:
    """Predicted against measured values, on one scale."""
    assert cohort.values is not None
    figure = Figure((3.4, 3.4))
    axes = figure.subplots()
    truth = cohort.values[answers.rows]
    ends = [min(truth.min(), answers.predicted.min()), max(truth.max(), answers.predicted.max())]
    axes.plot(ends, ends, color="#999999", linewidth=0.8, linestyle=":")
    size = float(np.clip(3000 / len(truth), 2, 18))
    axes.scatter(truth, answers.predicted, size, COLOURS[0], alpha=0.6, lw=0, rasterized=len(truth) > VECTOR_POINTS)
    name = short(cohort.target or "value")
    axes.set(xlabel=f"Measured {name}", ylabel=f"Predicted {name}", title=short(title), aspect="equal")
    return figure

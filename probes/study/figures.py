"""A study's own figures: each has a panel, or a row of them, for each run."""

import math
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from slidewise.probes.report import summary
from slidewise.probes.report.figures import LEGEND_ENTRIES, MARKERS, legend, palette, short
from slidewise.probes.study.findings import Candidate, Findings

ACROSS = 4  # panels in a row
MAPS_ACROSS = 6


def by_epoch(findings: Findings) -> Figure:
    """Test accuracy, with a line for each label fraction and a dashed one at the chosen snapshot."""
    figure, panels = _panels(list(findings.runs), sharey=True)
    result = findings.results["linear"]
    handles: list[Line2D] = []
    fractions = list(dict.fromkeys(row.fraction or 0 for row in result.rows))
    for name, axes in panels.items():
        candidates = findings.of_run(name)
        handles = []
        epochs = [candidate.epoch for candidate in candidates]
        for n, (fraction, colour) in enumerate(zip(fractions, palette(len(fractions)), strict=True)):
            rows = [result.find("accuracy", candidate.name, fraction)[0] for candidate in candidates]
            means = [row.value.mean if row.converged else np.nan for row in rows]
            handles += axes.plot(epochs, means, color=colour, marker=MARKERS[n % len(MARKERS)], markersize=3.5, lw=1.2)
        chosen = next(candidate for candidate in findings.chosen if candidate.run == name)
        axes.axvline(chosen.epoch, color="#59636e", lw=0.8, ls="--", zorder=0)
        axes.grid(axis="y", color="#e6e9ec")
    figure.supylabel("Test accuracy", size=9)
    names = [summary.percent(fraction) for fraction in fractions]
    legend(figure, handles[::-1], names[::-1], loc="outside right upper", title="Labels")  # type: ignore[arg-type]
    return figure


def losses(findings: Findings) -> Figure:
    """Each run's training loss by epoch."""
    figure, panels = _panels(list(findings.runs), sharey=False)
    for name, axes in panels.items():
        history = findings.runs[name].history
        axes.plot([row["epoch"] for row in history], [row["loss"] for row in history], color=palette(1)[0], lw=1)
    figure.supylabel("Loss", size=9)
    return figure


def maps(findings: Findings, candidates: list[Candidate]) -> Figure:
    """t-SNE of the same tiles, coloured by class."""
    result = findings.results["tsne"]
    across = min(len(candidates), MAPS_ACROSS)
    down = math.ceil(len(candidates) / across)
    figure = Figure((1.9 * across + 1.2, 2.05 * down), layout="constrained")
    labels = result.dataset.labels
    colours = palette(len(labels.names))
    for number, candidate in enumerate(candidates, start=1):
        axes = figure.add_subplot(down, across, number)
        layout = result.layouts[candidate.name]
        order = np.random.default_rng(0).permutation(len(layout.rows))
        size = float(np.clip(4000 / len(order), 0.4, 10))
        x, y = layout.points[order].T
        axes.scatter(x, y, s=size, c=colours[labels.codes[layout.rows[order]]], lw=0, rasterized=True)
        axes.set(title=short(candidate.name), xticks=[], yticks=[], aspect="equal", adjustable="datalim")
        axes.spines[:].set(visible=True, color="#d5d9dd")
    if len(colours) <= LEGEND_ENTRIES:
        dots = [Line2D([], [], color=colour, marker="o", linestyle="", markersize=5) for colour in colours]
        legend(figure, dots, labels.names, loc="outside right upper")  # type: ignore[arg-type]
    return figure


def _panels(names: list[str], sharey: bool) -> tuple[Figure, dict[str, Any]]:
    down = math.ceil(len(names) / ACROSS)
    across = math.ceil(len(names) / down)
    figure = Figure((2.5 * across + 1, 2.4 * down), layout="constrained")
    grid = figure.subplots(down, across, sharey=sharey, squeeze=False).ravel()
    for axes, name in zip(grid, names, strict=False):
        axes.set(title=short(name), xlabel="Epoch")
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    for axes in grid[len(names) :]:
        axes.remove()
    return figure, dict(zip(names, grid, strict=False))

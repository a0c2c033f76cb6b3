"""The calibration plot: whether a stated probability of 0.8 comes true eight times in ten."""

from collections.abc import Mapping

import numpy as np
from matplotlib.figure import Figure

from slidewise.probes.report.figures import LEGEND_ENTRIES, legend, palette, short
from slidewise.probes.scoring.results import Calibration


def calibration_curves(calibrations: Mapping[str, Calibration]) -> Figure:
    """A line for each encoder. A dot's area grows with the number of predictions in its bin."""
    figure = Figure((3.2, 3.2))
    axes = figure.subplots()
    axes.plot([0, 1], [0, 1], color="#bbbbbb", linewidth=0.8, linestyle=":")
    handles = []
    for found, colour in zip(calibrations.values(), palette(len(calibrations)), strict=True):
        handles += axes.plot(found.predicted, found.observed, color=colour, linewidth=1.2)
        areas = 6 + 120 * found.counts / np.sum(found.counts)
        axes.scatter(found.predicted, found.observed, areas, color=colour, linewidths=0, clip_on=False, zorder=3)
    if found.label is None:
        axes.set(xlabel="Probability of the predicted class", ylabel="Share that is right")
    else:
        axes.set(xlabel=f"Predicted probability of {short(found.label)}", ylabel="Share that has this class")
    axes.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02), aspect="equal")
    if len(handles) <= LEGEND_ENTRIES:
        legend(axes, handles, list(calibrations), loc="upper left", bbox_to_anchor=(1.02, 1))
    return figure

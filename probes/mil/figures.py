"""ROC curves and learning curves."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from sklearn.metrics import roc_curve

from slidewise.probes.mil.outcome import Fitted, log_odds
from slidewise.probes.report.figures import COLOURS, LEGEND_ENTRIES, legend, palette, short
from slidewise.probes.scoring.metrics import auc


def roc_curves(fit: Fitted, truths: Sequence[np.ndarray], classes: Sequence[str], title: str) -> Figure:
    """Each class against the rest, over the test bags of all folds. With two classes, each fold's curve too."""
    figure = Figure((3.2, 3.2))
    axes, handles, names = figure.subplots(), [], []
    axes.plot([0, 1], [0, 1], color="#bbbbbb", linewidth=0.8, linestyle=":")
    odds, binary = [log_odds(found) for found in fit.tested], len(classes) == 2
    for truth, scores in zip(truths, odds, strict=True) if binary and len(truths) > 1 else ():
        if 0 < truth.sum() < len(truth):
            axes.plot(*roc_curve(truth, scores[:, 1])[:2], color=COLOURS[1], linewidth=0.7, alpha=0.35)
    truth, scores = np.concatenate(truths), np.concatenate(odds)
    for code, colour in list(enumerate(palette(len(classes))))[binary:]:
        if not np.isnan(area := auc(truth == code, scores[:, code])):
            handles += axes.plot(*roc_curve(truth == code, scores[:, code])[:2], color=colour, linewidth=1.6)
            names.append(f"{classes[code]}: {area:.3f}")
    axes.set(xlabel="False positive rate", ylabel="True positive rate", title=short(title), aspect="equal")
    axes.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
    if 0 < len(names) <= LEGEND_ENTRIES:
        legend(axes, handles, names, loc="upper left", bbox_to_anchor=(1.02, 1), title="Pooled AUC")
    return figure


def loss_curves(fit: Fitted, title: str) -> Figure:
    figure = Figure((3.8, 3.2))
    axes = figure.subplots()
    for losses, best in zip(fit.losses, fit.best_epochs, strict=True):
        epochs = np.arange(1, len(losses) + 1)
        handles = [axes.plot(epochs, losses[:, n], color=COLOURS[n], linewidth=0.9, alpha=0.7)[0] for n in (0, 1)]
        handles += axes.plot(best, losses[best - 1, 1], "o", color="black", markersize=3.5, zorder=3)
    axes.set(xlabel="Epoch", ylabel="Loss", title=short(title), ylim=(0, None))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    legend(axes, handles, ["training", "validation", "weights kept"], loc="upper left", bbox_to_anchor=(1.02, 1))
    return figure

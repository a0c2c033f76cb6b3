"""ROC curves and learning curves."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from sklearn.metrics import roc_curve

from slidewise.probes.mil.outcome import EncoderFit, log_odds
from slidewise.probes.report.figures import COLOURS, LEGEND_ENTRIES, legend, palette, short
from slidewise.probes.scoring.metrics import auc


def roc_curves(fit: EncoderFit, truths: Sequence[np.ndarray], classes: Sequence[str], title: str) -> Figure:
    """Each class against the rest, over the test bags of all folds. With two classes, each fold's curve too."""
    figure = Figure((3.2, 3.2))
    axes = figure.subplots()
    axes.plot([0, 1], [0, 1], color="#bbbbbb", linewidth=0.8, linestyle=":")
    odds = [log_odds(tested) for tested in fit.tested]
    is_binary = len(classes) == 2
    if is_binary and len(truths) > 1:
        for truth, scores in zip(truths, odds, strict=True):
            if 0 < truth.sum() < len(truth):
                axes.plot(*roc_curve(truth, scores[:, 1])[:2], color=COLOURS[1], linewidth=0.7, alpha=0.35)
    truth = np.concatenate(truths)
    scores = np.concatenate(odds)
    colours = palette(len(classes))
    handles = []
    names = []
    for code in [1] if is_binary else range(len(classes)):
        area = auc(truth == code, scores[:, code])
        if not np.isnan(area):
            handles += axes.plot(*roc_curve(truth == code, scores[:, code])[:2], color=colours[code], linewidth=1.6)
            names.append(f"{classes[code]}: {area:.3f}")
    axes.set(xlabel="False positive rate", ylabel="True positive rate", title=short(title), aspect="equal")
    axes.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
    if 0 < len(names) <= LEGEND_ENTRIES:
        legend(axes, handles, names, loc="upper left", bbox_to_anchor=(1.02, 1), title="Pooled AUC")
    return figure


def loss_curves(fit: EncoderFit, title: str) -> Figure:
    """Each fold's training and validation loss by epoch, with a dot at the epoch whose weights were kept."""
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

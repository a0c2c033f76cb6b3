"""ROC curves and learning curves."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from sklearn.metrics import roc_curve

from slidewise.probes.report.figures import COLOURS, LEGEND_ENTRIES, legend, palette, short
from slidewise.probes.scoring.classes import Outcome, together
from slidewise.probes.scoring.metrics import positive_class


def has_fold_curves(outcomes: Sequence[Outcome]) -> bool:
    """Whether `roc_curves` draws thin lines: there are two classes and several folds, of which one has both."""
    return len(outcomes) > 1 and outcomes[0].scores.shape[1] == 2 and any(np.ptp(each.truth) for each in outcomes)


def roc_curves(outcomes: Sequence[Outcome], classes: Sequence[str], title: str) -> Figure:
    """Each class against the rest, over all tests together. With two classes, each test's own curve too."""
    figure = Figure((3.2, 3.2))
    axes = figure.subplots()
    axes.plot([0, 1], [0, 1], color="#bbbbbb", linewidth=0.8, linestyle=":")
    colours = palette(len(classes))

    def draw(outcome: Outcome, code: int, **style: Any) -> list:
        positive = outcome.truth == code
        if positive.all() or not positive.any():
            return []
        return axes.plot(*roc_curve(positive, outcome.scores[:, code])[:2], color=colours[code], **style)

    positive = positive_class(classes)
    whole = together(outcomes)
    handles = {}
    for code in range(len(classes)) if positive is None else [positive]:
        if has_fold_curves(outcomes):
            for outcome in outcomes:
                draw(outcome, code, linewidth=0.7, alpha=0.35)
        for line in draw(whole, code, linewidth=1.6):
            handles[classes[code]] = line
    axes.set(xlabel="False positive rate", ylabel="True positive rate", title=short(title), aspect="equal")
    axes.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
    if 0 < len(handles) <= LEGEND_ENTRIES:
        legend(axes, list(handles.values()), list(handles), loc="upper left", bbox_to_anchor=(1.02, 1))
    return figure


def loss_curves(losses: Sequence[np.ndarray], best_epochs: Sequence[int], title: str) -> Figure:
    """Each fold's (epochs, 2) training and validation loss, with a dot at the epoch whose weights were kept."""
    figure = Figure((3.8, 3.2))
    axes = figure.subplots()
    for own, best in zip(losses, best_epochs, strict=True):
        epochs = np.arange(1, len(own) + 1)
        handles = [axes.plot(epochs, own[:, n], color=COLOURS[n], linewidth=0.9, alpha=0.7)[0] for n in (0, 1)]
        handles += axes.plot(best, own[best - 1, 1], "o", color="black", markersize=3.5, zorder=3)
    axes.set(xlabel="Epoch", ylabel="Loss", title=short(title), ylim=(0, None))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    legend(axes, handles, ["training", "validation", "weights kept"], loc="upper left", bbox_to_anchor=(1.02, 1))
    return figure

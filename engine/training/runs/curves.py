"""A run's log as a table and as a picture."""

import csv
import io
import math
from collections.abc import Mapping, Sequence

from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.figure import Figure

TITLES = {
    "loss": "Loss",
    "knn": "Nearest-neighbour accuracy",
    "rank": "Effective rank of the features",
    "spread": "Spread of outputs (0 is collapse)",
    "lr": "Learning rate",
    "positives": "Extra positives a tile",
}
LIMITS = {"loss": (None, None), "knn": (None, None), "spread": (0, 1.02)}
COLOUR = "#0072b2"
ACROSS = 3
History = Sequence[Mapping[str, float]]


def as_table(history: History) -> bytes:
    """The content of log.csv. A value that was not measured at some step is `nan` there."""
    text = io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys(key for row in history for key in row)), restval="nan")
    writer.writeheader()
    writer.writerows(history)
    return text.getvalue().encode()


def as_picture(history: History) -> bytes:
    """The content of curves.png."""
    buffer = io.BytesIO()
    shown = [key for key in TITLES if any(key in row for row in history)]
    down = math.ceil(len(shown) / ACROSS)
    across = math.ceil(len(shown) / down)
    with style.context(["default", {"font.size": 9, "axes.spines.top": False, "axes.spines.right": False}]):
        figure = Figure((3.3 * across, 2.6 * down), layout="constrained")
        for number, key in enumerate(shown, start=1):
            axes = figure.add_subplot(down, across, number)
            _draw(axes, [row for row in history if key in row], key)
            axes.set(title=TITLES[key], xlabel="Epoch", xlim=(0, 1.02 * history[-1]["epoch"]))
            axes.set(ylim=LIMITS.get(key, (0, 1.05 * axes.get_ylim()[1])))
        figure.savefig(buffer, format="png", dpi=130)
    return buffer.getvalue()


def _draw(axes: Axes, rows: History, key: str) -> None:
    """A measure of the encoder begins at its value before training. Its bars are the noise of the change from there."""
    epochs = [row["epoch"] for row in rows]
    values = [row[key] for row in rows]
    before = rows[-1].get(f"{key}_before")
    if before is None:
        axes.plot(epochs, values, color=COLOUR, lw=1.2)
        return
    axes.axhline(before, color="#777777", lw=0.8, ls="--", label="Before training")
    axes.plot([0, *epochs], [before, *values], "o-", color=COLOUR, lw=1.2, ms=3, clip_on=False)
    if f"{key}_margin" in rows[-1]:
        axes.errorbar(epochs, values, [row[f"{key}_margin"] for row in rows], fmt="none", color=COLOUR, lw=0.8)
    axes.legend(edgecolor="none", framealpha=0.9)

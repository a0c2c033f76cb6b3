"""A run's log as a table and as a picture."""

import csv
import io
from collections.abc import Mapping, Sequence

from matplotlib import style
from matplotlib.figure import Figure

TITLES = {
    "loss": "Loss",
    "spread": "Spread of outputs (0 is collapse)",
    "lr": "Learning rate",
    "positives": "Extra positives a tile",
}
LIMITS = {"loss": (None, None), "spread": (0, 1.02)}
History = Sequence[Mapping[str, float]]


def as_table(history: History) -> bytes:
    """The content of log.csv."""
    text = io.StringIO()
    writer = csv.DictWriter(text, list(history[0]))
    writer.writeheader()
    writer.writerows(history)
    return text.getvalue().encode()


def as_picture(history: History) -> bytes:
    """The content of curves.png."""
    buffer = io.BytesIO()
    shown = [key for key in TITLES if key in history[0]]
    with style.context(["default", {"font.size": 9, "axes.spines.top": False, "axes.spines.right": False}]):
        figure = Figure((3.3 * len(shown), 2.6), layout="constrained")
        for axes, key in zip(figure.subplots(1, len(shown)), shown, strict=True):
            axes.plot([row["epoch"] for row in history], [row[key] for row in history], color="#0072b2", lw=1.2)
            axes.set(title=TITLES[key], xlabel="Epoch", xlim=(0, None), ylim=LIMITS.get(key, (0, None)))
        figure.savefig(buffer, format="png", dpi=130)
    return buffer.getvalue()

"""The figures, as vector files with real text. They are drawn without pyplot, so nothing global changes."""

import io
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from slidewise.probes.cohort.table import Categorical
from slidewise.probes.report.names import distinct, short
from slidewise.probes.report.palette import COLOURS, palette
from slidewise.probes.scoring.results import Result

STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # a $ in a class name is a $
    "font.size": 9,
    "axes.titlesize": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "pdf.fonttype": 42,
    "svg.fonttype": "none",
    "svg.hashsalt": "slidewise",
}
FORMATS: dict[str, dict[str, Any]] = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}
MARKERS = "os^Dv"
LEGEND_ENTRIES = 20
NUMBERED_CLASSES = 12  # a larger confusion matrix has a colour bar in place of numbers
VECTOR_POINTS = 3000  # more points than this are drawn as pixels
MARGIN_INCHES = 0.1


def render(draw: Callable[..., Figure], *arguments: Any) -> dict[str, bytes]:
    """The figure that `draw(*arguments)` makes, as a file of each format, whatever the user's matplotlibrc says."""
    files = {}
    with style.context(["default", STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the SVG leaves fonts to the browser
        figure = draw(*arguments)
        # Laid out and measured once: `bbox_inches="tight"` would draw it twice for each format.
        FigureCanvasAgg(figure)
        layout = figure.get_layout_engine()
        if layout:
            layout.execute(figure)
            figure.set_layout_engine(None)
        bounds = figure.get_tightbbox().padded(MARGIN_INCHES)
        for suffix, metadata in FORMATS.items():
            buffer = io.BytesIO()
            figure.savefig(buffer, format=suffix, dpi=300, bbox_inches=bounds, metadata=metadata)
            files[suffix] = buffer.getvalue()
    return files


def accuracy_curves(result: Result) -> Figure:
    """The linear probe's accuracy against the fraction of the labels, with a line for each encoder."""
    figure = Figure((5.4, 3.4))
    axes = figure.subplots()
    handles = []
    for n, encoder in enumerate(result.dataset.features):
        rows = result.find("accuracy", encoder)
        colour = COLOURS[n % len(COLOURS)]
        marker = MARKERS[n % len(MARKERS)]
        x = [100 * (row.fraction or 0) for row in rows]
        means = [row.value.mean if row.converged else np.nan for row in rows]
        drawn = [row.value.ci95 if row.converged else None for row in rows]
        low, high = np.clip([band or (np.nan, np.nan) for band in drawn], 0, 1).T
        axes.fill_between(x, low, high, color=colour, alpha=0.18, linewidth=0)
        axes.vlines(x, low, high, color=colour, alpha=0.4, linewidth=1)  # a lone fraction has no band
        handles += axes.plot(x, means, color=colour, marker=marker, markersize=4, clip_on=False)
    axes.set(xlabel="Labels used (%)", ylabel="Accuracy", xlim=(0, None))
    axes.set_ylim(max(0, axes.get_ylim()[0]), min(1, axes.get_ylim()[1]))
    axes.grid(axis="y", color="#e6e9ec")
    legend(axes, handles, list(result.dataset.features), loc="upper left", bbox_to_anchor=(1.02, 1))
    return figure


def confusion_matrix(counts: np.ndarray, classes: Sequence[str], title: str) -> Figure:
    """The (true, predicted) `counts` as shares of each true class."""
    names = distinct(classes)
    lines = 1 + max(name.count("\n") for name in names)
    side = min(10, max(2.6, 0.5 * len(classes) * lines))
    figure = Figure((side, side))
    axes = figure.subplots()
    shares = counts / counts.sum(1, keepdims=True).clip(1)
    picture = axes.imshow(shares, cmap="Blues", vmin=0, vmax=1, interpolation="none")
    size = min(9, 480 / len(classes) / lines)
    axes.set_xticks(range(len(names)), names, rotation=40, ha="right", rotation_mode="anchor", size=size)
    axes.set_yticks(range(len(names)), names, size=size)
    axes.set(xlabel="Predicted class", ylabel="True class", title=short(title))
    axes.spines[:].set_visible(False)
    if len(classes) > NUMBERED_CLASSES:
        figure.colorbar(picture, shrink=0.6)
        return figure
    for (row, column), share in np.ndenumerate(shares):
        text = f"{share:.2f}" if counts[row].any() else "-"
        colour = "white" if share > 0.55 else "black"
        axes.text(column, row, text, ha="center", va="center", size=8, color=colour, in_layout=False)
    return figure


def tsne_maps(points: np.ndarray, colourings: dict[str, Categorical], title: str) -> Figure:
    """The same (N, 2) points once for each colouring, such as by class and by slide."""
    figure = Figure((4.8 * len(colourings), 4))
    figure.subplots_adjust(wspace=0.05)
    order = np.random.default_rng(0).permutation(len(points))  # so that no class is drawn over the others
    size = float(np.clip(15_000 / len(points), 0.6, 24))
    for axes, (name, column) in zip(
        figure.subplots(1, len(colourings), squeeze=False)[0], colourings.items(), strict=True
    ):
        colours = np.vstack([palette(len(column.names)), mpl.colors.to_rgba("#bbbbbb")])
        axes.scatter(*points[order].T, size, colours[column.codes[order]], lw=0, rasterized=len(order) > VECTOR_POINTS)
        count = f" ({len(column.names):,})" if len(column.names) > LEGEND_ENTRIES else ""
        axes.set(title=f"{short(title)}, by {name}{count}", aspect="equal", adjustable="datalim")
        axes.set(xticks=[], yticks=[])
        axes.spines[:].set(visible=True, color="#d5d9dd")
        if column.names and not count:
            dots = [Line2D([], [], color=colour, marker="o", linestyle="", markersize=5) for colour in colours[:-1]]
            across = max(1, min(5, 48 // (6 + max(len(short(each)) for each in column.names))))
            legend(axes, dots, column.names, loc="upper center", bbox_to_anchor=(0.5, 0), ncols=across)
    return figure


def legend(axes: Axes, handles: Sequence[Any], names: Sequence[str], **placement: Any) -> None:
    """Add a legend. Its texts are set afterwards, since matplotlib drops names that begin with an underscore."""
    drawn = axes.legend(handles, ["-"] * len(names), handletextpad=0.3, columnspacing=1, **placement)
    for text, name in zip(drawn.get_texts(), distinct(names), strict=True):
        text.set_text(name)

"""A result's headline scores as a grid, for the page and the terminal alike."""

from collections.abc import Sequence

from slidewise.probes.scoring.results import Result, Row

TITLES = {"linear": "Linear probe", "svm": "SVM", "retrieval": "Retrieval", "tsne": "t-SNE"}
METRICS = {"accuracy": "Accuracy", "train_accuracy": "Train accuracy", "auc": "AUC", "f1": "F1"}
CLASS_METRICS = ("precision", "recall", "f1", "auc")
UNCONVERGED = "not converged"

Grid = tuple[list[str], dict[tuple[str, ...], list[Row | None]]]  # column titles; cells by the lines' titles


def title(metric: str) -> str:
    """A metric's name as a column heading."""
    name = metric.replace("acc@", "ACC@").replace("mmv", "mMV").replace("_plurality", " plurality")
    return METRICS.get(metric) or (name if "@" in name else name.capitalize())


def percent(fraction: float) -> str:
    """A fraction as text, such as 10% for 0.1."""
    return f"{100 * fraction:g}%"


def headline_metrics(result: Result) -> list[str]:
    """The metrics of a result's first table."""
    if result.probe == "linear":
        return ["accuracy", "f1", "auc", "train_accuracy"]
    if result.probe != "retrieval":
        return ["accuracy", "f1", "auc"]
    ks = sorted(set(result.settings["ks"]))
    return [*(f"acc@{k}" for k in ks), f"mmv@{ks[-1]}", f"mmv_plurality@{ks[-1]}"]


def grid(rows: Sequence[Row], metrics: Sequence[str]) -> Grid:
    """A column for each metric, and a line for each encoder (or pair), fraction and class."""
    metrics = [metric for metric in metrics if any(row.metric == metric for row in rows)]
    lines: dict[tuple[str, ...], list[Row | None]] = {}
    for row in rows:
        if row.metric in metrics:
            share = [] if row.fraction is None else [percent(row.fraction)]
            name = row.encoder if row.minus is None else f"{row.encoder} minus {row.minus}"
            line = (*share, name) if row.label is None else (row.label, name)
            lines.setdefault(line, [None] * len(metrics))[metrics.index(row.metric)] = row
    first = []
    if rows[0].label is not None:
        first = ["Class"]
    elif rows[0].fraction is not None:
        first = ["Labels"]
    return [*first, "Encoder", *map(title, metrics)], lines


def headline(result: Result) -> Grid:
    """A result's first table: its main scores over all classes."""
    return grid([row for row in result.rows if row.label is None], headline_metrics(result))


def score_text(row: Row | None) -> str:
    """The mean, and the SD where there is one."""
    if row is None:
        return ""
    if row.converged is False:
        return UNCONVERGED
    sign = "" if row.minus is None else "+"
    spread = "" if row.value.sd is None else f" ± {row.value.sd:.3f}"
    return f"{row.value.mean:{sign}.3f}{spread}"


def statements(results: Sequence[Result]) -> tuple[list[str], list[str]]:
    """The labels and splits that were used, and all that a reader must be warned of, each once."""
    designs = [result.design for result in results if result.design]
    warnings = [text for design in designs for text in design.warnings]
    warnings += [text for result in results for text in (*result.warnings, *result.dataset.notes)]
    said = [text for result in results for text in result.dataset.describe()]
    said += [design.statement for design in designs]
    return list(dict.fromkeys(said)), list(dict.fromkeys(warnings))

"""A result's headline scores as a grid, for the page and the terminal alike."""

from collections.abc import Sequence

from slidewise.probes.scoring.results import Result, Row

TITLES = {
    "linear": "Linear probe",
    "svm": "SVM",
    "retrieval": "Retrieval",
    "robustness": "Robustness",
    "tsne": "t-SNE",
}
METRICS = {
    "auc": "AUC",
    "auprc": "AUPRC",
    "c_index": "C-index",
    "pearson": "Pearson's r",
    "spearman": "Spearman's rho",
    "mae": "Mean absolute error",
    "site_probe_accuracy": "Site told by a linear probe",
}
SITE_ONLY = "site_only_"
# The columns of a first table, as far as a result has them. The first that it has is its main score.
HEADLINE = (
    "auc", "auprc", "accuracy", "balanced_accuracy", "sensitivity", "specificity", "f1", "train_accuracy",
    "c_index", "pearson", "spearman", "mae", "robustness_index", "site_probe_accuracy",
)  # fmt: skip
CLASS_METRICS = ("sensitivity", "specificity", "precision", "f1", "auc", "auprc")
UNCONVERGED = "not converged"

Grid = tuple[list[str], dict[tuple[str, ...], list[Row | None]]]  # column titles; cells by the lines' titles


def title(metric: str) -> str:
    """A metric's name as a column heading."""
    if metric.startswith(SITE_ONLY):
        return f"Site-only {title(metric.removeprefix(SITE_ONLY))}"
    name = metric.replace("acc@", "ACC@").replace("mmv", "mMV").replace("_plurality", " plurality")
    return METRICS.get(metric) or (name if "@" in name else name.replace("_", " ").capitalize())


def heading(result: Result) -> str:
    """A probe's name as a heading. It is empty for `mil` and the other commands."""
    return "Slide retrieval" if result.settings.get("level") == "slide" else TITLES.get(result.probe, "")


def percent(fraction: float) -> str:
    """A fraction as text, such as 10% for 0.1."""
    return f"{100 * fraction:g}%"


def headline_metrics(result: Result) -> list[str]:
    """The metrics of a result's first table."""
    present = dict.fromkeys(row.metric for row in result.rows)
    baselines = [metric for metric in present if metric.startswith(SITE_ONLY)]
    if result.probe == "retrieval":
        ks = sorted(set(result.settings["ks"]))
        return [*(f"acc@{k}" for k in ks), f"mmv@{ks[-1]}", f"mmv_plurality@{ks[-1]}", *baselines]
    if len(result.dataset.labels.names) > 2:  # the table by class has these
        present.pop("sensitivity", None)
        present.pop("specificity", None)
    return [*(metric for metric in HEADLINE if metric in present), *baselines]


def grid(rows: Sequence[Row], metrics: Sequence[str]) -> Grid:
    """A column for each metric, and a line for each encoder (or pair), fraction, class and site."""
    metrics = [metric for metric in metrics if any(row.metric == metric for row in rows)]
    lines: dict[tuple[str, ...], list[Row | None]] = {}
    for row in rows:
        if row.metric in metrics:
            share = [] if row.fraction is None else [percent(row.fraction)]
            name = row.name if row.minus is None else f"{row.name} minus {row.minus_name}"
            subset = row.site or row.label
            line = (*share, name) if subset is None else (subset, name)
            lines.setdefault(line, [None] * len(metrics))[metrics.index(row.metric)] = row
    first = []
    if rows[0].site is not None:
        first = ["Site"]
    elif rows[0].label is not None:
        first = ["Class"]
    elif rows[0].fraction is not None:
        first = ["Labels"]
    compared = "Encoder, model" if any(row.model for row in rows) else "Encoder"
    return [*first, compared, *map(title, metrics)], lines


def headline(result: Result) -> Grid:
    """A result's first table: its main scores over all classes."""
    return grid([row for row in result.rows if row.label is None], headline_metrics(result))


def score_text(row: Row | None) -> str:
    """The headline value. A difference has its sign."""
    if row is None:
        return ""
    if row.converged is False:
        return UNCONVERGED
    sign = "" if row.minus is None else "+"
    return f"{row.value.mean:{sign}.3f}"


def excludes_zero(row: Row) -> bool:
    """Whether a difference is clear: it has an interval, and that lies on one side of zero."""
    return row.value.ci95 is not None and row.value.ci95[0] * row.value.ci95[1] > 0


def statements(results: Sequence[Result]) -> tuple[list[str], list[str]]:
    """The labels and splits that were used, and all that a reader must be warned of, each once."""
    designs = [result.design for result in results if result.design]
    warnings = [text for design in designs for text in design.warnings]
    warnings += [text for result in results for text in (*result.warnings, *result.dataset.notes)]
    said = [text for result in results for text in result.dataset.describe()]
    said += [design.statement for design in designs]
    return list(dict.fromkeys(said)), list(dict.fromkeys(warnings))

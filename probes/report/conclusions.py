"""A result's main finding in words, which claims no more than its intervals allow."""

from collections.abc import Sequence

from slidewise.engine.core.text import some
from slidewise.probes.report import summary
from slidewise.probes.scoring.results import Result, Row

CHANCE = {"auc": 0.5, "c_index": 0.5, "pearson": 0.0}
NAMES = {"accuracy": "accuracy", "robustness_index": "robustness index"}  # others are as in a table's heading


def conclusion(result: Result) -> str:
    """Which encoder did best on the main score, and whether it is clear of chance and of the next."""
    rows = [row for row in result.last_rows if row.label is None and row.converged is not False]
    rows = [row for row in rows if not row.metric.startswith(summary.SITE_ONLY)]
    metric = next((name for name in summary.headline_metrics(result) if any(row.metric == name for row in rows)), None)
    if metric is None:
        return ""
    best, *others = sorted((row for row in rows if row.metric == metric), key=lambda row: -row.value.mean)
    heading = summary.heading(result)
    if heading and best.fraction is not None:
        heading += f", with {summary.percent(best.fraction)} of the labels"
    sentences = [f"{heading}:"] if heading else []
    sentences.append(score_sentence(best))
    if metric == "robustness_index":
        sentences.append(_what_decides(best, result.details["chance"]))
    if others:
        sentences.append(comparison([result.difference(metric, best.name, other.name) for other in others]))
    return " ".join(filter(None, sentences))


def score_sentence(row: Row) -> str:
    """One score with its interval, and a caution if that does not rule out chance."""
    name = NAMES.get(row.metric) or summary.title(row.metric)
    text = f"{row.name} reaches {name} {value_text(row)}."
    if row.metric in CHANCE and row.value.ci95 and row.value.ci95[0] <= CHANCE[row.metric]:
        text += " That is not clearly better than chance."
    return text


def value_text(row: Row) -> str:
    """A score or a difference, with its interval in brackets."""
    if row.value.ci95 is None:
        return f"{row.value.mean:.3f}"
    low, high = row.value.ci95
    return f"{row.value.mean:.3f} (95% interval {low:.3f} to {high:.3f})"


def comparison(gaps: Sequence[Row | None]) -> str:
    """What the best encoder's paired differences from the others show. They are in order, from the second best."""
    tied = [gap.minus_name for gap in gaps if gap and gap.value.mean == 0]
    if tied:
        return f"It ties with {some(tied, between=' and with ')}."
    gap = gaps[0]
    if gap is None:
        return ""
    text = f"It leads {gap.minus_name} by {value_text(gap)}"
    return f"{text}." if summary.excludes_zero(gap) else f"{text}, which these data cannot tell from no difference."


def _what_decides(row: Row, chance: float) -> str:
    low, high = row.value.ci95 or (0, 1)
    if low > max(0.5, chance):
        return "The class decides which tiles are near more than the site does."
    if high < min(0.5, chance):
        return "The site decides which tiles are near more than the class does."
    return f"Neither the class nor the site clearly decides which tiles are near: random features score {chance:.2f}."

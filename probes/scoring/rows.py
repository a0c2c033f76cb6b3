"""From a classifier's predictions on each split to a result's rows, with paired differences between encoders."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from slidewise.probes.cohort.splits import Design
from slidewise.probes.scoring import metrics
from slidewise.probes.scoring.intervals import Estimate, over_groups, over_repeats
from slidewise.probes.scoring.results import Result, Row

PAIRED = ("accuracy", "f1", "auc")


@dataclass(frozen=True)
class Outcome:
    """One fit, scored."""

    scores: metrics.Scores
    confusion: np.ndarray
    right: np.ndarray  # for each test row
    converged: bool | None = None


def outcome(truth: np.ndarray, predicted: np.ndarray, scores: np.ndarray, converged: bool | None = None) -> Outcome:
    matrix = metrics.confusion(truth, predicted, scores.shape[1])
    return Outcome(metrics.classification(truth, predicted, scores), matrix, truth == predicted, converged)


def add_outcomes(
    result: Result,
    plan: Design,
    tests: Sequence[np.ndarray],
    outcomes: dict[str, list[Outcome]],
    over: str,
    fraction: float | None = None,
) -> None:
    """`outcomes` has one for each of `tests`, by encoder. With one test, accuracy's interval is over its groups."""

    def estimate(key: tuple[str, int | None], fits: list[Outcome], minus: list[Outcome] | None) -> Estimate | None:
        if len(tests) == 1 and key == ("accuracy", None):
            right = fits[0].right.astype(float) - (minus[0].right if minus else 0)
            return over_groups(right, plan.groups[tests[0]], plan.unit)
        values = [np.array([fit.scores.get(key, np.nan) for fit in each]) for each in (fits, minus or [])]
        return over_repeats(values[0] - values[1] if minus else values[0], over)

    classes = result.dataset.labels.names
    for encoder, fits in outcomes.items():
        for metric, code in sorted({key: 0 for fit in fits for key in fit.scores}, key=_whole_first):
            if value := estimate((metric, code), fits, None):
                label = None if code is None else classes[code]
                result.rows.append(Row(encoder, metric, value, fraction, label, converged=_converged(fits)))
        result.confusions[encoder] = np.sum([fit.confusion for fit in fits], 0)
        if _converged(fits) is False:
            del result.confusions[encoder]
    for (one, fits), (other, minus) in combinations(outcomes.items(), 2):
        for metric in PAIRED:
            if value := estimate((metric, None), fits, minus):
                result.differences.append(Row(one, metric, value, fraction, None, other, _converged(fits + minus)))


def _whole_first(key: tuple[str, int | None]) -> int:
    return -1 if key[1] is None else key[1]


def _converged(fits: list[Outcome]) -> bool | None:
    return None if fits[0].converged is None else all(fit.converged for fit in fits)

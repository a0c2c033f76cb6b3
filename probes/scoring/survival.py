"""Statistics of survival times: Harrell's C, Kaplan-Meier curves, the log-rank test and a hazard ratio.

`events` says whether each time ended in the event. A time that did not is censored: the event came later, if ever.
"""

import math
from dataclasses import dataclass

import numpy as np
import scipy

from slidewise.probes.scoring.intervals import ratio

Z95 = 1.959963984540054
MAX_LOG_RATIO = 20.0  # a hazard ratio beyond e to this power is infinite in truth


def c_index(times: np.ndarray, events: np.ndarray, risks: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Harrell's C for each line of (R, n) `weights`. It is NaN where no two patients can be compared.

    Two patients can be compared if one had the event while the other was still followed, even if only until that very
    time. C is the share of such pairs in which the first has the higher risk. Equal risks count half.
    """
    stages = 2 * np.unique(times, return_inverse=True)[1] + ~events  # at one time, events come before censoring
    order = np.argsort(stages, kind="stable")
    starts = np.append(np.unique(stages[order], return_index=True)[1], len(order))
    events = events[order]
    risks = risks[order]
    counts = np.ascontiguousarray(weights.T[order])
    concordant = np.zeros(len(weights))
    comparable = np.zeros(len(weights))

    # Each range of stages is halved, and the pairs that span its halves are counted by sorting: n log n in all.
    ranges = [(0, len(starts) - 1)]
    while ranges:
        first, last = ranges.pop()
        middle = (first + last) // 2
        if middle == first:
            continue
        ranges += [(first, middle), (middle, last)]
        earlier = starts[first] + np.flatnonzero(events[starts[first] : starts[middle]])
        if not len(earlier):
            continue
        later = starts[middle] + np.argsort(risks[starts[middle] : starts[last]])
        below = np.zeros((len(later) + 1, len(weights)), counts.dtype)
        np.cumsum(counts[later], 0, out=below[1:])
        lower, not_higher = (np.searchsorted(risks[later], risks[earlier], side) for side in ("left", "right"))
        own = counts[earlier]
        concordant += (own * (below[lower] + below[not_higher])).sum(0, dtype=float) / 2
        comparable += own.sum(0, dtype=float) * below[-1]
    return ratio(concordant, comparable)


@dataclass(frozen=True)
class KaplanMeier:
    """The share of patients without the event, just after each distinct time."""

    times: np.ndarray
    survival: np.ndarray
    low: np.ndarray  # the 95% band, by Greenwood's variance on the log-log scale
    high: np.ndarray
    censored: np.ndarray  # whether any patient is censored at that time


def kaplan_meier(times: np.ndarray, events: np.ndarray) -> KaplanMeier:
    """The product-limit estimate of survival."""
    distinct = np.unique(times)
    followed, had_event = _life_table(distinct, times, events)
    survival = np.cumprod(1 - had_event / followed)
    variance = np.cumsum(had_event / (followed * np.maximum(followed - had_event, 1)))
    inner = np.where((survival > 0) & (survival < 1), survival, 0.5)  # at 0 and 1 the band has no width
    spread = np.exp(Z95 * np.sqrt(variance) / -np.log(inner))
    censored = np.isin(distinct, times[~events])
    return KaplanMeier(distinct, survival, survival**spread, survival ** (1 / spread), censored)


def at_risk(times: np.ndarray, when: np.ndarray) -> np.ndarray:
    """How many patients are still followed at each of the times `when`."""
    return len(times) - np.searchsorted(np.sort(times), when)


def log_rank(
    times: np.ndarray, events: np.ndarray, in_group: np.ndarray, strata: np.ndarray | None = None
) -> tuple[float, float] | None:
    """The chi-squared statistic and the p-value that a group survives as the rest do. None if it cannot be tested.

    With `strata`, a number for each patient, patients are compared only within their stratum.
    """
    own_followed, own_events, followed, had_event = _risk_sets(times, events, in_group, strata)
    share = own_followed / followed
    variance = (had_event * share * (1 - share) * (followed - had_event) / np.maximum(followed - 1, 1)).sum()
    if variance <= 0:
        return None
    statistic = float((own_events - had_event * share).sum() ** 2 / variance)
    return statistic, math.erfc(math.sqrt(statistic / 2))


def hazard_ratio(
    times: np.ndarray, events: np.ndarray, in_group: np.ndarray, strata: np.ndarray | None = None
) -> tuple[float, float, float] | None:
    """A group's hazard over that of the rest, and its 95% interval, by Cox's model with Efron's rule for ties.

    None where it is zero or infinite, as when one group has no event. `strata` is as for `log_rank`.
    """
    from scipy.optimize import brentq  # slow to import

    own_followed, own_events, followed, tied = _risk_sets(times, events, in_group, strata)
    of_event = np.repeat(np.arange(len(tied)), tied)
    gone = (np.arange(len(of_event)) - (tied.cumsum() - tied)[of_event]) / tied[of_event]
    own = own_followed[of_event] - gone * own_events[of_event]
    others = (followed - own_followed)[of_event] - gone * (tied - own_events)[of_event]
    with np.errstate(divide="ignore"):
        log_odds = np.log(own) - np.log(others)

    def excess(log_ratio: float) -> float:
        return float(events[in_group].sum() - scipy.special.expit(log_ratio + log_odds).sum())

    if not excess(-MAX_LOG_RATIO) > 0 > excess(MAX_LOG_RATIO):
        return None
    found = brentq(excess, -MAX_LOG_RATIO, MAX_LOG_RATIO)
    expected = scipy.special.expit(found + log_odds)
    half = Z95 / math.sqrt((expected * (1 - expected)).sum())
    return math.exp(found), math.exp(found - half), math.exp(found + half)


def _risk_sets(times: np.ndarray, events: np.ndarray, in_group: np.ndarray, strata: np.ndarray | None) -> np.ndarray:
    """(4, T): at each stratum's times of events, the `_life_table` of the group, and then that of all."""
    strata = np.zeros(len(times)) if strata is None else strata
    tables = []
    for stratum in np.unique(strata):
        everyone = strata == stratum
        own = everyone & in_group
        when = np.unique(times[everyone & events])
        tables.append(
            [*_life_table(when, times[own], events[own]), *_life_table(when, times[everyone], events[everyone])]
        )
    return np.concatenate(tables, 1)


def _life_table(when: np.ndarray, times: np.ndarray, events: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """How many patients are followed, and how many have the event, at each of the times `when`."""
    ended = np.sort(times[events])
    return at_risk(times, when), np.searchsorted(ended, when, "right") - np.searchsorted(ended, when)

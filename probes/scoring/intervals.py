"""95% intervals for any score, by resampling whole patients.

A score is computed for all resamples at once, as an array of `1 + RESAMPLES` values whose first is the score of the
data as they are. Every encoder is scored on the same resamples, so a difference of two such arrays is paired.
"""

from dataclasses import dataclass, replace

import numpy as np
import scipy

RESAMPLES = 1000
MAX_BLOCKS = 2000  # more patients than this are dealt at random into so many blocks, which are resampled in their place

Limits = tuple[float, float]  # the least and the greatest value that a score can have
SHARE: Limits = (0.0, 1.0)
CORRELATION: Limits = (-1.0, 1.0)
POSITIVE: Limits = (0.0, np.inf)


@dataclass(frozen=True)
class Estimate:
    """A score's headline value, with its interval where the data give one."""

    mean: float
    sd: float | None = None  # over the draws or folds of which the score is the mean
    ci95: tuple[float, float] | None = None
    n: int | None = None
    over: str | None = None  # what was resampled, of which there are `n`: patients, slides, tiles or images
    repeats: int | None = None  # the number of those draws or folds
    ci95_repeats: tuple[float, float] | None = None  # Student's, over them. It shows only how the splits vary

    def __neg__(self) -> "Estimate":
        ci95, ci95_repeats = (each and (0 - each[1], 0 - each[0]) for each in (self.ci95, self.ci95_repeats))
        return replace(self, mean=0 - self.mean, ci95=ci95, ci95_repeats=ci95_repeats)


@dataclass(frozen=True)
class Score:
    """One score on the data and on each resample of them. `Resamples.score` makes one."""

    values: np.ndarray  # (1 + RESAMPLES,); NaN where a resample gives no score
    repeats: np.ndarray  # the score of each draw or fold, on the data as they are
    limits: Limits
    trials: int | None  # of a share: how many independent patients, or pairs of them, stand behind it
    n: int
    over: str
    parts: tuple["Score", ...] = ()  # of a mean over classes: each class's own score

    def __sub__(self, other: "Score") -> "Score":
        """The paired difference. Both must come from the same resamples."""
        span = self.limits[1] - self.limits[0]
        values = self.values - other.values
        repeats = self.repeats - other.repeats
        return replace(self, values=values, repeats=repeats, limits=(-span, span), trials=None, parts=())

    def estimate(self) -> Estimate | None:
        """None if the data give no score, as with the AUC of one class."""
        mean = float(self.values[0])
        if np.isnan(mean):
            return None
        found = Estimate(mean, ci95=self._interval(mean), n=self.n, over=self.over)
        known = self.repeats[~np.isnan(self.repeats)]
        if len(known) < 2:
            return found
        sd = float(known.std(ddof=1))
        half = float(scipy.special.stdtrit(len(known) - 1, 0.975)) * sd / len(known) ** 0.5
        return replace(found, sd=sd, repeats=len(known), ci95_repeats=(mean - half, mean + half))

    def _interval(self, mean: float) -> tuple[float, float] | None:
        drawn = np.sort(self.values[1:][~np.isnan(self.values[1:])])
        if self.n < 2 or not len(drawn):
            return None
        tail = int(0.025 * len(drawn))
        # Percentiles are too close together on few patients, by the factor that separates Student's t from the normal.
        t_over_normal = float(scipy.special.stdtrit(self.n - 1, 0.975) / scipy.special.ndtri(0.975))
        widening = t_over_normal * (self.n / (self.n - 1)) ** 0.5
        low = max(self.limits[0], mean - widening * max(0, mean - float(drawn[tail])))
        high = min(self.limits[1], mean + widening * max(0, float(drawn[-1 - tail]) - mean))
        for part in self.parts:  # a rare class that is never or always found does not vary between the resamples
            own = part.estimate()
            if own and own.ci95:
                low = min(low, mean - (own.mean - own.ci95[0]) / len(self.parts))
                high = max(high, mean + (own.ci95[1] - own.mean) / len(self.parts))
        has_width = high - low > 1e-6
        if self.trials and (has_width or mean in SHARE):
            # Resampling cannot show an error that the sample lacks, so no bound is tighter than a perfect score's.
            perfect = 0.05 ** (1 / self.trials)
            return min(low, perfect), max(high, 1 - perfect)
        return (low, high) if has_width else None


class Resamples:
    """How often each patient is drawn in each resample. A patient's rows are always drawn together.

    Args:
        groups: (N,) each row's patient, or whatever else is known to be independent.
        unit: What a group is, such as "patient".
        scored: The rows that have a prediction. Only their patients are drawn. None stands for all rows.
        seed: Fixes the resamples.
    """

    def __init__(self, groups: np.ndarray, unit: str, scored: np.ndarray | None = None, seed: int = 0) -> None:
        rows = np.arange(len(groups)) if scored is None else scored
        distinct, numbers = np.unique(groups[rows], return_inverse=True)
        self.groups = groups
        self.count = len(distinct)
        self.over = f"{unit}s"
        rng = np.random.default_rng(seed)
        blocks = min(self.count, MAX_BLOCKS)
        self._block_of = np.full(len(groups), -1)
        self._block_of[rows] = (rng.permutation(self.count) % blocks)[numbers]
        drawn = rng.integers(blocks, size=(blocks, RESAMPLES)) * (1 + RESAMPLES) + np.arange(1, 1 + RESAMPLES)
        counts = np.bincount(drawn.ravel(), minlength=blocks * (1 + RESAMPLES))
        self._counts = counts.reshape(blocks, 1 + RESAMPLES).astype(np.float32)
        self._counts[:, 0] = 1

    def weights(self, rows: np.ndarray) -> np.ndarray:
        """(1 + RESAMPLES, n) float32: how often each of these rows is drawn."""
        return self._counts[self._blocks(rows)].T

    def sums(self, rows: np.ndarray, values: np.ndarray) -> np.ndarray:
        """(1 + RESAMPLES, K): each resample's sums of the (n, K) `values` of these rows."""
        blocks = self._blocks(rows)
        by_block = [np.bincount(blocks, column, len(self._counts)) for column in values.T]
        return (np.array(by_block) @ self._counts).T

    def tally(self, rows: np.ndarray, bins: np.ndarray, size: int) -> np.ndarray:
        """(size, 1 + RESAMPLES) float32: how many of these rows each resample has in each of `size` bins."""
        ones = np.ones(len(rows), np.float32)
        return scipy.sparse.csr_array((ones, (bins, self._blocks(rows))), (size, len(self._counts))) @ self._counts

    def score(self, values: np.ndarray, limits: Limits = SHARE, trials: int | None = None) -> Score:
        """A score from its value on each resample.

        Args:
            values: (1 + RESAMPLES,), or a line of these for each draw or fold, of which the mean is taken.
            limits: The least and the greatest value that the score can have.
            trials: How many independent patients, or pairs of them, stand behind a share. By default, all patients.
        """
        lines = np.atleast_2d(values).astype(float)
        if limits == SHARE and trials is None:
            trials = self.count
        return Score(known_mean(lines), lines[:, 0].copy(), limits, trials, self.count, self.over)

    def share(self, rows: np.ndarray, values: np.ndarray) -> Score:
        """The mean over these rows of a value from 0 to 1, such as whether each row was answered rightly."""
        total, count = self.sums(rows, np.column_stack([values, np.ones(len(rows))])).T
        return self.score(ratio(total, count), trials=self.groups_in(rows))

    def groups_in(self, rows: np.ndarray) -> int:
        """How many patients these rows come from."""
        return len(np.unique(self.groups[rows]))

    def _blocks(self, rows: np.ndarray) -> np.ndarray:
        blocks = self._block_of[rows]
        if (blocks < 0).any():
            raise ValueError("only the scored rows are resampled")
        return blocks


def ratio(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    """`part / whole`, and NaN where there is no whole."""
    return part / np.where(whole == 0, np.nan, whole)


def known_mean(values: np.ndarray) -> np.ndarray:
    """The mean, along the first axis, of the values that are not NaN. It is NaN where all are."""
    return ratio(np.nansum(values, 0), np.count_nonzero(~np.isnan(values), 0))

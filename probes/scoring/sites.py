"""How much of a score the site alone could give, since an encoder also sees a laboratory's stain and scanner."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from slidewise.engine.core.progress import Notice
from slidewise.engine.core.text import some
from slidewise.probes.cohort.table import Cohort
from slidewise.probes.scoring import metrics
from slidewise.probes.scoring.intervals import Estimate, Resamples, known_mean

SITE_WARNING = "site-predicts-label"
SITE_ONLY_AUC = "site_only_auc"
MAX_SITES = 50  # the largest so many are scored one by one
STRONG_AUC = 0.8  # a site-only AUC that is warned of, however few the patients are
WEAK_AUC = 0.6  # and one that is warned of if its interval is above 0.5


def rows_by_site(cohort: Cohort, rows: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    """Each of the largest sites, with the places in `rows` that it has. Nothing unless the cohort has several sites."""
    if len(cohort.sites.names) < 2:
        return
    codes = cohort.sites.codes[rows]
    sizes = np.bincount(codes[codes >= 0])
    for code in np.sort(np.argsort(-sizes, kind="stable")[:MAX_SITES]):
        if sizes[code]:
            yield cohort.sites.names[code], np.flatnonzero(codes == code)


def others_at_site(values: np.ndarray, sites: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """(N, K): for each row, the mean of `values` over the other patients of its site.

    Args:
        values: (N, K).
        sites: (N,) numbered from 0. A row with -1, or whose patient is alone at its site, gets the mean of all rows.
        groups: (N,) the patients, numbered from 0.
    """
    site = sites + 1
    patient = np.unique(groups * (site.max() + 1) + site, return_inverse=True)[1]  # at that site
    others = np.where(site > 0, np.bincount(site)[site] - np.bincount(patient)[patient], 0)
    found = np.empty(values.shape)
    for number, column in enumerate(values.T):
        sums = np.bincount(site, column)[site] - np.bincount(patient, column)[patient]
        found[:, number] = np.where(others > 0, sums / np.maximum(others, 1), column.mean())
    return found


def site_only_auc(cohort: Cohort, groups: np.ndarray, unit: str, seed: int) -> dict[str | None, Estimate]:
    """The AUC of predicting each patient's class from the other patients of the site: by class, and None for all.

    Two patients of one site count as a tie. Leaving each out would otherwise rank them in the wrong order every time,
    and hide much of what the site tells. For the same reason the AUC is never put below 0.5.
    """
    if len(cohort.sites.names) < 2 or len(cohort.labels.names) < 2:
        return {}
    rows = np.flatnonzero(cohort.labels.codes >= 0)
    labels = cohort.labels.take(rows)
    sites = cohort.sites.codes[rows]
    resamples = Resamples(groups, unit, rows, seed)
    tally = partial(resamples.tally, rows)
    scores = {}
    for code, name in enumerate(labels.names):
        positive = labels.codes == code
        shares = others_at_site(positive[:, None], sites, groups[rows])[:, 0].round(3)
        # Ranked by site first, the shares order only the pairs within a site. That part of the area is taken back.
        whole, within, tied = (metrics.areas(positive, by, tally)[0] for by in (shares, 2 * sites + shares, sites))
        exact = metrics.auc(positive, shares) - metrics.auc(positive, 2 * sites + shares) + metrics.auc(positive, sites)
        values = (whole - within + tied).astype(float)
        trials = min(resamples.groups_in(rows[positive]), resamples.groups_in(rows[~positive]))
        scores[name] = resamples.score(np.maximum(0.5, values - values[0] + round(exact, 12)), trials=trials)
    fewest = min(score.trials or 0 for score in scores.values())
    mean = known_mean(np.array([score.values for score in scores.values()]))
    overall = resamples.score(mean, trials=min(resamples.count, len(scores) * fewest // 2))
    estimates = {None: overall.estimate()} | {name: score.estimate() for name, score in scores.items()}
    return {name: estimate for name, estimate in estimates.items() if estimate}


def site_warning(baseline: dict[str | None, Estimate], sites_apart: bool) -> list[str]:
    """The warning that the site predicts the label, or one of its classes, if it does.

    Args:
        baseline: What `site_only_auc` found.
        sites_apart: Whether every score comes from sites that the model was not trained on.
    """

    def is_clear(found: Estimate, least: float) -> bool:
        return found.mean >= least and found.ci95 is not None and found.ci95[0] > 0.5

    overall = baseline.get(None)
    if overall is None:
        return []
    classes = [f"{name} (AUC {own.mean:.2f})" for name, own in baseline.items() if name and is_clear(own, STRONG_AUC)]
    if overall.mean >= STRONG_AUC or is_clear(overall, WEAK_AUC):
        text = f"The site alone predicts the label, with an AUC of {overall.mean:.2f}."
    elif classes:
        text = f"The site alone predicts the class {some(classes)}."
    else:
        return []
    return [site_notice(text, sites_apart)]


def site_notice(text: str, sites_apart: bool) -> Notice:
    """The warning that begins with `text`, on what the site predicts, and goes on to say what follows from that."""
    if sites_apart:
        text += " No site is in both training and test, which stops a model from learning each site's share of a class."
        text += " A stain or scanner that several sites have in common can still raise the scores."
    else:
        text += " A model can reach that by recognising a laboratory's stain or scanner, so these scores do not show"
        text += " that it has learnt the tissue."
    return Notice(SITE_WARNING, text)

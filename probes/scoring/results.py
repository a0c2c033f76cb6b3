"""What a probe returns: rows of scores, paired differences, and what its figures are drawn from."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np

from slidewise.engine.core.errors import SlidewiseError
from slidewise.probes.cohort.dataset import Dataset
from slidewise.probes.cohort.splits import Design
from slidewise.probes.scoring.intervals import Estimate, Score
from slidewise.probes.scoring.saved import SavedModel

Entry = str | tuple[str, str | None]  # what is compared: an encoder, or an encoder and a model


def encoder_and_model(entry: Entry) -> tuple[str, str | None]:
    """The model is None where only encoders are compared."""
    return (entry, None) if isinstance(entry, str) else entry


def name_of(entry: Entry) -> str:
    """What tables and figures call it."""
    return ", ".join(filter(None, encoder_and_model(entry)))


@dataclass(frozen=True)
class Row:
    """One score of one encoder."""

    encoder: str
    metric: str
    value: Estimate
    fraction: float | None = None
    label: str | None = None  # the class; None for the whole
    minus: str | None = None  # in a paired difference, the encoder that is subtracted
    converged: bool | None = None
    site: str | None = None  # in the scores by site
    model: str | None = None  # where a run compares several models
    minus_model: str | None = None

    @property
    def name(self) -> str:
        """The encoder, with the model where there are several."""
        return name_of((self.encoder, self.model))

    @property
    def minus_name(self) -> str | None:
        """The same for what a paired difference subtracts."""
        return self.minus and name_of((self.minus, self.minus_model))

    def as_dict(self) -> dict[str, Any]:
        """As in results.json: keys that do not apply are left out."""
        keys: dict[str, Any] = {"encoder": self.encoder, "model": self.model}
        keys |= {"minus": self.minus, "minus_model": self.minus_model, "metric": self.metric, "fraction": self.fraction}
        keys |= {"class": self.label, "site": self.site, **asdict(self.value), "converged": self.converged}
        return {key: value for key, value in keys.items() if value is not None}


@dataclass(frozen=True)
class Neighbours:
    queries: np.ndarray  # (Q,) rows of the dataset
    rows: np.ndarray  # (Q, k), nearest first; -1 where none is left
    scores: np.ndarray  # (Q, k) cosines


@dataclass(frozen=True)
class Layout:
    rows: np.ndarray  # (n,) rows of the dataset, the same for every encoder
    points: np.ndarray  # (n, 2)


@dataclass(frozen=True)
class Calibration:
    """Predicted probabilities against what came true, in the bins that hold any prediction."""

    predicted: np.ndarray  # the mean probability
    observed: np.ndarray  # the share that came true
    counts: np.ndarray
    label: str | None  # the class whose probability it is; None for that of whichever class was predicted


@dataclass
class Result:
    """What one probe, or one cross-validation, found for every encoder."""

    probe: str
    dataset: Dataset
    design: Design | None  # t-SNE has none
    method: str  # in a sentence or two
    settings: dict[str, Any]
    rows: list[Row] = field(default_factory=list)
    differences: list[Row] = field(default_factory=list)
    by_site: list[Row] = field(default_factory=list)
    paired: dict[Entry, dict[str, Score]] = field(default_factory=dict, repr=False)  # what `differences` subtract
    pooling: str = ""  # a sentence on how the draws or folds make each headline value
    things: str = "tiles"  # what a row of the dataset is
    warnings: list[str] = field(default_factory=list)
    details: dict[str, Any] = field(default_factory=dict)  # plain values, for results.json
    confusions: dict[str, np.ndarray] = field(default_factory=dict)  # by `name_of`, as are the next three
    calibrations: dict[str, Calibration] = field(default_factory=dict)
    neighbours: dict[str, Neighbours] = field(default_factory=dict)
    layouts: dict[str, Layout] = field(default_factory=dict)
    models: list[SavedModel] = field(default_factory=list)  # saved with the report, for `predict`

    @property
    def converged(self) -> bool:
        return all(row.converged is not False for row in self.rows)

    @property
    def names(self) -> list[str]:
        """The names of what is compared, in the order of the rows."""
        return list(dict.fromkeys(row.name for row in self.rows)) or list(self.dataset.features)

    @property
    def last_rows(self) -> list[Row]:
        """The rows of the largest fraction, or all where there are no fractions."""
        return [row for row in self.rows if row.fraction == self.rows[-1].fraction]

    def difference(self, metric: str, name: str, minus: str) -> Row | None:
        """The paired difference at the largest fraction, in whichever order the two are named."""
        rows = (row for row in reversed(self.differences) if row.metric == metric)
        row = next((row for row in rows if {row.name, row.minus_name} == {name, minus}), None)
        if row is None or row.name == name or row.minus is None:
            return row
        flipped = replace(row, encoder=row.minus, minus=row.encoder, value=-row.value)
        return replace(flipped, model=row.minus_model, minus_model=row.model)

    def find(
        self,
        metric: str,
        encoder: str | None = None,
        fraction: float | None = None,
        label: str | None = None,
        model: str | None = None,
    ) -> list[Row]:
        """Of the whole, unless `label` names a class; of every encoder, fraction and model, unless one is named."""
        rows = (row for row in self.rows if (row.metric, row.label) == (metric, label) and model in (None, row.model))
        return [row for row in rows if encoder in (None, row.encoder) and fraction in (None, row.fraction)]

    def mean(
        self,
        metric: str,
        encoder: str | None = None,
        fraction: float | None = None,
        label: str | None = None,
        model: str | None = None,
    ) -> float:
        """The headline value of the one row that `find` gives."""
        rows = self.find(metric, encoder, fraction, label, model)
        if len(rows) != 1:
            raise SlidewiseError(f"{len(rows)} rows match {metric!r}: name one metric, encoder, fraction and model.")
        if rows[0].converged is False:
            raise SlidewiseError(f"The fit of {rows[0].encoder} has not converged: raise max_iterations.")
        return rows[0].value.mean

"""What a probe returns: rows of scores, paired differences, and what its figures are drawn from."""

from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from slidewise.engine.core.errors import SlidewiseError
from slidewise.probes.cohort.dataset import Dataset
from slidewise.probes.cohort.splits import Design
from slidewise.probes.scoring.intervals import Estimate
from slidewise.probes.scoring.saved import SavedModel


@dataclass(frozen=True)
class Row:
    encoder: str
    metric: str
    value: Estimate
    fraction: float | None = None
    label: str | None = None  # the class; None for the whole
    minus: str | None = None  # in a paired difference, the encoder that is subtracted
    converged: bool | None = None

    def as_dict(self) -> dict[str, Any]:
        """As in results.json: keys that do not apply are left out."""
        keys = {"encoder": self.encoder, "minus": self.minus, "metric": self.metric, "fraction": self.fraction}
        keys |= {"class": self.label, **asdict(self.value), "converged": self.converged}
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


@dataclass
class Result:
    probe: str
    dataset: Dataset
    design: Design | None  # t-SNE has none
    method: str  # in a sentence or two
    settings: dict[str, Any]
    rows: list[Row] = field(default_factory=list)
    differences: list[Row] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    details: dict[str, Any] = field(default_factory=dict)  # plain values, for results.json
    confusions: dict[str, np.ndarray] = field(default_factory=dict)  # by encoder, as are the next two
    neighbours: dict[str, Neighbours] = field(default_factory=dict)
    layouts: dict[str, Layout] = field(default_factory=dict)
    models: list[SavedModel] = field(default_factory=list)  # saved with the report, for `predict`

    @property
    def converged(self) -> bool:
        return all(row.converged is not False for row in self.rows)

    def find(
        self, metric: str, encoder: str | None = None, fraction: float | None = None, label: str | None = None
    ) -> list[Row]:
        """Of the whole, unless `label` names a class; of every encoder and fraction, unless one is named."""
        rows = (row for row in self.rows if (row.metric, row.label) == (metric, label))
        return [row for row in rows if encoder in (None, row.encoder) and fraction in (None, row.fraction)]

    def mean(
        self, metric: str, encoder: str | None = None, fraction: float | None = None, label: str | None = None
    ) -> float:
        if len(rows := self.find(metric, encoder, fraction, label)) != 1:
            raise SlidewiseError(f"{len(rows)} rows match {metric!r}: name one metric, encoder and fraction.")
        if rows[0].converged is False:
            raise SlidewiseError(f"The fit of {rows[0].encoder} has not converged: raise max_iterations.")
        return rows[0].value.mean

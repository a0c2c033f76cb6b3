"""The numbers behind the built-in overlays: a row for each tile of a slide, which the page turns into colours."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from slidewise.engine.core.cache import Cache
from slidewise.engine.core.errors import SlidewiseError
from slidewise.probes.search.vectors import cosines, unit
from slidewise.viewer.catalog import Catalog, Entry
from slidewise.viewer.components import Components, fit_components, in_blocks, sample

DARKEST_SHARE = 0.1  # of the query's own slide, at or below the bottom of the similarity scale
MAX_KEPT_BYTES = 64 << 20


@dataclass(frozen=True)
class Values:
    """The numbers of one overlay on one slide."""

    rows: np.ndarray  # (N, columns)
    about: dict[str, Any]  # what the legend needs


class Overlays:
    """The overlays that are computed from the features of the slides in `catalog`. Recent ones are remembered."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._components = Cache[Components](1)
        self._values = Cache[Values](MAX_KEPT_BYTES, lambda values: values.rows.nbytes)

    def components(self, entry: Entry) -> Values:
        """Each tile's three main components, as red, green and blue from 0 to 1."""

        def compute() -> Values:
            features = entry.features.features
            fitted = self._components.get(None, lambda: fit_components(sample(self._catalog)))
            return Values(fitted.colours(features), {"shares": fitted.shares.tolist()})

        return self._values.get((entry.key, "components"), compute)

    def similarity(self, entry: Entry, origin: Entry, x: int, y: int) -> Values:
        """Each tile's cosine to the tile at x, y of `origin`. That slide sets the scale for every other."""
        row = origin.row_at(x, y)

        def scores(slide: Entry) -> Values:
            def compute() -> Values:
                query = unit(np.asarray(origin.features.features[row], np.float32))
                features = slide.features.features
                if features.shape[1:] != query.shape:
                    raise SlidewiseError(f"{slide.record.id} and {origin.record.id} were made with different settings.")
                return Values(np.concatenate([cosines(block, query) for block in in_blocks(features)]), {})

            return self._values.get((slide.key, origin.key, row), compute)

        low = min(float(np.quantile(scores(origin).rows, DARKEST_SHARE)), 0.999)
        return Values(scores(entry).rows[:, None], {"low": low, "high": 1.0})


def tile_quality(entry: Entry) -> Values:
    """Each tile's share of tissue and its focus, as `embed` stored them. Without them there are no columns."""
    tissue_share = entry.features.tissue_share
    focus = entry.features.focus
    if tissue_share is None or focus is None:
        return Values(np.empty((len(entry.features), 0)), {})
    return Values(np.column_stack([tissue_share, focus]), {})

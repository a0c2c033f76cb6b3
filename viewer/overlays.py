"""The numbers behind the overlays: a row for each tile of a slide, which the page turns into colours."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from slidewise.engine.core.cache import Cache
from slidewise.engine.core.errors import SlidewiseError
from slidewise.engine.core.text import as_utf8
from slidewise.engine.store.features import SlideFeatures
from slidewise.probes.search.vectors import cosines, unit
from slidewise.viewer.catalog import Catalog, Entry, UnknownError
from slidewise.viewer.components import Components, fit_components, in_blocks, sample

if TYPE_CHECKING:
    from slidewise.probes.predict.tiles import TileModel

DARKEST_SHARE = 0.1  # of the query's own slide, at or below the bottom of the similarity scale
MAX_KEPT_BYTES = 64 << 20


@dataclass(frozen=True)
class Values:
    rows: np.ndarray  # (N, columns)
    about: dict[str, Any]  # a few numbers for the legend


class Overlays:
    def __init__(self, catalog: Catalog, runs: Sequence[str | Path] = ()) -> None:
        self._catalog = catalog
        self._models = [(as_utf8(str(run)), load_model(run, catalog)) for run in runs]
        self._components = Cache[Components](1)
        self._values = Cache[Values](MAX_KEPT_BYTES, lambda values: values.rows.nbytes)

    @property
    def models(self) -> list[dict[str, Any]]:
        return [
            {"name": Path(run).name or run, "task": model.task, "columns": model.columns} for run, model in self._models
        ]

    def components(self, entry: Entry) -> Values:
        def compute() -> Values:
            features = entry.features.features
            fitted = self._components.get(None, lambda: fit_components(sample(self._catalog)))
            return Values(fitted.colours(features), {"shares": fitted.shares.tolist()})

        return self._values.get((entry.key, "components"), compute)

    def similarity(self, entry: Entry, origin: Entry, x: int, y: int) -> Values:
        """To the tile at x, y of `origin`. The scale comes from that slide, so that it is the same on every other."""
        row = origin.row_at(x, y)

        def scores(of: Entry) -> Values:
            def compute() -> Values:
                query = unit(np.asarray(origin.features.features[row], np.float32))
                features = of.features.features
                if features.shape[1:] != query.shape:
                    raise SlidewiseError(f"{of.record.id} and {origin.record.id} were made with different settings.")
                return Values(np.concatenate([cosines(block, query) for block in in_blocks(features)]), {})

            return self._values.get((of.key, origin.key, row), compute)

        low = min(float(np.quantile(scores(origin).rows, DARKEST_SHARE)), 0.999)
        return Values(scores(entry).rows[:, None], {"low": low, "high": 1.0})

    def model(self, entry: Entry, number: int) -> Values:
        if not 0 <= number < len(self._models):
            raise UnknownError("The viewer was started without that --model.")

        def compute() -> Values:
            _, model = self._models[number]
            slide = entry.features
            return Values(model.score(slide), {"notes": list(model_notes(model, slide))})

        return self._values.get((entry.key, "model", number), compute)


def model_notes(model: "TileModel", slide: SlideFeatures) -> Iterator[str]:
    yield from model.doubts(slide)
    if slide.provenance["fingerprint"] in model.seen:
        yield "The model was trained on this slide."
    if model.uniform:
        yield "Mean pooling gives every tile the same weight."
    elif model.pools_patients:
        yield "The model pools a patient's slides. This is its attention on this slide alone."


def load_model(run: str | Path, catalog: Catalog) -> "TileModel":
    from slidewise.probes.predict.tiles import TileModel  # torch, which nothing else here needs
    from slidewise.probes.scoring.saved import saved_encoders

    held = saved_encoders(run)
    model = TileModel.load(run, catalog.encoder if len(held) > 1 else None)
    if (fitting := model.check(catalog.store)) != catalog.encoder:
        raise SlidewiseError(f"{run} was fitted on {fitting}, not on {catalog.encoder}: give --encoder {fitting}.")
    return model

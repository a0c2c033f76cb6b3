"""The saved models that `--model` names: their scores for each tile, and what they say of a whole slide."""

import hashlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from slidewise.engine.core.cache import Cache
from slidewise.engine.core.errors import SlidewiseError
from slidewise.engine.store.features import SlideFeatures
from slidewise.kernels.arrays import on_host
from slidewise.viewer.catalog import Catalog, Entry, UnknownError
from slidewise.viewer.names import named_paths
from slidewise.viewer.overlays import MAX_KEPT_BYTES, Values

if TYPE_CHECKING:
    from slidewise.probes.predict.tiles import BagScores, TileModel


class Models:
    """Loads the models at once, so that one that does not fit the store is refused before the viewer starts.

    Args:
        catalog: The slides.
        runs: The folders of `probe linear` or `mil`, or single models' files.

    Attributes:
        by_name: The models.
        descriptions: What the page needs to offer them. An `id` is a hash of the model, so that a saved address
            never shows another model under the same name.
    """

    def __init__(self, catalog: Catalog, runs: Sequence[str | Path] = ()) -> None:
        self.by_name: dict[str, TileModel] = {}
        self.descriptions: list[dict[str, Any]] = []
        for name, run in named_paths(runs).items():
            model, model_id = _load(run, catalog)
            self.by_name[name] = model
            self.descriptions.append({"name": name, "id": model_id, "task": model.task, "columns": model.columns})
        self._values = Cache[Values](MAX_KEPT_BYTES, lambda values: values.rows.nbytes)

    @property
    def tile_classes(self) -> Sequence[str]:
        """The classes of the first linear probe, if there is one."""
        return next((model.classes for model in self.by_name.values() if model.task == "linear"), ())

    def scores(self, entry: Entry, name: str) -> Values:
        """A probe's probabilities or a MIL model's attention, with the slide's `prediction` and the `notes` on it."""
        if name not in self.by_name:
            raise UnknownError("The viewer was started without that --model.")

        def compute() -> Values:
            from slidewise.probes.mil.bags import Bag, Piece

            model = self.by_name[name]
            slide = entry.features
            scores = model.apply(Bag(slide.id, [Piece(slide)]))
            about = {"prediction": _prediction(model, scores), "notes": list(_notes(model, slide))}
            return Values(scores.tiles, about | {"trained": _was_trained_on(model, slide)})

        return self._values.get((entry.key, name), compute)

    def predictions(self, entry: Entry) -> list[dict[str, Any]]:
        """What each model says of the whole slide."""
        return [{"model": name, **self.scores(entry, name).about} for name in self.by_name]


def _load(run: Path, catalog: Catalog) -> tuple["TileModel", str]:
    from slidewise.probes.predict.tiles import TileModel
    from slidewise.probes.scoring.saved import load_model, saved_encoders

    saved = load_model(run, catalog.encoder if len(saved_encoders(run)) > 1 else None)
    model = TileModel(saved)
    fitting = model.check(catalog.store)
    if fitting != catalog.encoder:
        raise SlidewiseError(f"{run} was fitted on {fitting}, not on {catalog.encoder}: give --encoder {fitting}.")
    digest = hashlib.sha256(repr(saved.classes).encode())
    for _, tensor in sorted(saved.tensors.items()):
        digest.update(on_host(tensor).astype(np.float64).tobytes())
    return model, digest.hexdigest()[:6]


def _prediction(model: "TileModel", scores: "BagScores") -> str:
    if scores.bag is None:
        shares = np.bincount(scores.tiles.argmax(1)) / len(scores.tiles)
        return f"{model.classes[shares.argmax()]} in {shares.max():.0%} of the tiles"
    answer = model.answer(scores.bag)
    if model.target == "survival":
        return f"{answer['risk_group']} risk ({answer['risk']:.3g})"
    predicted = answer["predicted"]
    if model.target == "value":
        return f"{model.target_name or 'value'} {predicted:.4g}"
    return f"{predicted}, probability {scores.bag[model.classes.index(predicted)]:.2f}"


def _was_trained_on(model: "TileModel", slide: SlideFeatures) -> bool:
    return not model.seen.isdisjoint(slide.fingerprints)


def _notes(model: "TileModel", slide: SlideFeatures) -> Iterator[str]:
    yield from model.doubts(slide)
    if _was_trained_on(model, slide):
        yield "The model was trained on this slide."
    if model.uniform:
        yield "Mean pooling gives every tile the same weight."
    if model.pools_patients:
        yield "The model pools a patient's slides. This is its answer for this slide alone."

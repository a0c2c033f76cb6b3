"""Find what the user gave `predict`, and embed new inputs just as the model's own were embedded."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from slidewise.engine.annotations.regions import chosen_classes
from slidewise.engine.core.errors import SlidewiseError
from slidewise.engine.core.paths import user_path
from slidewise.engine.core.progress import Observer
from slidewise.engine.core.settings import Runtime, Settings
from slidewise.engine.core.urls import is_url
from slidewise.engine.encoders.spec import stored_spec
from slidewise.engine.inputs.collect import Collected, collect
from slidewise.engine.pipeline.embedder import Embedder
from slidewise.engine.pipeline.report import Report
from slidewise.engine.store.store import RECORDS, Store
from slidewise.probes.predict.folder import STORE, PredictionFolder
from slidewise.probes.predict.settings import Reading
from slidewise.probes.predict.tiles import NETWORK_KEYS, TileModel, difference


def given_store(inputs: Sequence[str | Path]) -> Store | None:
    """The store among the inputs, if there is one. It must be the only input."""
    for given in inputs:
        if is_url(given):
            continue
        has_records = str(given) and os.path.isdir(user_path(given) / RECORDS)  # noqa: PTH112 - it never raises
        if has_records and Store(given).encoders:
            if len(inputs) > 1:
                raise SlidewiseError(f"{given} is a store, and a store must be the only input.")
            return Store(given)
    return None


def collect_inputs(inputs: Sequence[str | Path], reading: Reading, out: Path, urls: bool = False) -> Collected:
    """The slides and patches that `embed` would find in the inputs, apart from those in `out`."""
    classes = chosen_classes(reading.regions, reading.region_classes)
    return collect(inputs, reading.kind, reading.masks, [out], reading.regions, classes, urls)


def embed_for(
    model: TileModel,
    inputs: Sequence[str | Path],
    folder: PredictionFolder,
    reading: Reading,
    runtime: Runtime,
    observer: Observer,
) -> tuple[Report, str]:
    """Embed the inputs into the folder's own store. Returns the report, and the encoder's name in that store."""
    settings = tiling_for(model, reading)
    with Embedder(spec_for(model, reading.weights), runtime) as embedder:
        name = _check_encoder(model, embedder)
        folder.start()
        report = embedder.embed(
            inputs,
            folder.path / STORE,
            settings,
            slide_mpp=reading.slide_mpp,
            kind=reading.kind,
            masks=reading.masks,
            regions=reading.regions,
            region_classes=reading.region_classes,
            overwrite=reading.overwrite,
            observer=observer,
            skip=[folder.path],
        )
    return report, name


def tiling_for(model: TileModel, reading: Reading) -> Settings:
    """The tiling that the model was fitted on. Only a model of patch images can be told another scale and size."""
    own = Settings.from_stored(model.fitted_on.settings)
    asked = replace(own, mpp=reading.mpp or own.mpp, tile=reading.tile or own.tile, overlap=0)
    if (asked.mpp, asked.tile) == (own.mpp, own.tile):
        return own
    if not model.fitted_on.patches:
        raise SlidewiseError(
            f"The model was fitted on tiles of {own.tile} px at {own.mpp:g} µm/px, and works on no others. "
            "Leave out --mpp and --tile."
        )
    return asked


def spec_for(model: TileModel, weights: str | Path | None) -> str:
    """The model's encoder as `--encoder` takes it. `weights` says where its file is, if that has moved."""
    return stored_spec(model.encoder, model.fitted_on.settings["weights_hash"], [model.fitted_on.spec], weights)


def _check_encoder(model: TileModel, embedder: Embedder) -> str:
    """The encoder's name in a store, if it is the very one that the model was fitted on."""
    ((name, identity),) = embedder.identities().items()
    found = difference(identity, model.fitted_on.settings, NETWORK_KEYS)
    if found:
        raise SlidewiseError(
            f"{embedder.specs[0]} is not the encoder that the model was fitted on: {found}. "
            "Give the right file with --weights."
        )
    return name

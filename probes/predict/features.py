"""Get the features that a model needs: from a store that has them, or by embedding new inputs as its own were."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from slidewise.engine.core.errors import SlidewiseError
from slidewise.engine.core.paths import user_path
from slidewise.engine.core.settings import Settings
from slidewise.engine.encoders.spec import stored_spec
from slidewise.engine.pipeline.embedder import Embedder
from slidewise.engine.store.store import RECORDS, Store
from slidewise.probes.predict.settings import Reading
from slidewise.probes.predict.tiles import NETWORK_KEYS, TileModel, difference


def given_store(inputs: Sequence[str | Path]) -> Store | None:
    stores = [given for given in inputs if str(given) and os.path.isdir(user_path(given) / RECORDS)]  # noqa: PTH112
    stores = [given for given in stores if Store(given).encoders]
    if stores and len(inputs) > 1:
        raise SlidewiseError(f"{stores[0]} is a store, and a store must be the only input.")
    return Store(stores[0]) if stores else None


def tiling_for(model: TileModel, reading: Reading) -> Settings:
    """The model's own. Only one that was fitted on patch images can be told their scale."""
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
    return stored_spec(model.encoder, model.fitted_on.settings["weights_hash"], [model.fitted_on.spec], weights)


def check_encoder(model: TileModel, embedder: Embedder) -> str:
    """Its folder's name, if it is the very encoder that the model was fitted on."""
    ((name, identity),) = embedder.identities().items()
    if found := difference(identity, model.fitted_on.settings, NETWORK_KEYS):
        raise SlidewiseError(
            f"{embedder.specs[0]} is not the encoder that the model was fitted on: {found}. "
            "Give the right file with --weights."
        )
    return name

"""The tiles that `embed` has already cut, so that training need not look for tissue again."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from slidewise.engine.core.errors import SlideError, SlidewiseError
from slidewise.engine.core.paths import user_path
from slidewise.engine.core.settings import UNKNOWN_WEIGHTS, Settings
from slidewise.engine.core.validation import is_given
from slidewise.engine.inputs.source import Source
from slidewise.engine.slides.formats import open_slide
from slidewise.engine.store.features import SlideFeatures, tile_level0
from slidewise.engine.store.records import Record, tissue_rule_of
from slidewise.engine.store.store import NOT_ENCODERS, RECORDS, Store, share_tiles
from slidewise.engine.tissue.grid import Grid
from slidewise.engine.training.data.tile_map import TileMap

TILING = ("mpp", "tile", "overlap", "min_tissue")


class StoredTiles:
    """One tiling of a store's slides.

    Args:
        location: The store, or one encoder's folder in it.
        asked: The user's settings. Those of the tiles that were left at their defaults become the store's.
        slide_mpp: The user's scale for slides that state none.
    """

    def __init__(self, location: str | Path, asked: Settings, slide_mpp: float | None) -> None:
        path = user_path(location).absolute()
        is_folder = not (path / RECORDS).is_dir() and (path.parent / RECORDS).is_dir() and path.is_dir()
        self.store = Store(path.parent if is_folder else location)
        names = [self.store.choose_encoder(path.name)] if is_folder else self.store.encoders
        folders = _matching_folders(self.store, names, asked)
        stored = next(iter(folders.values()))
        self.encoders = list(folders)
        self.settings = replace(asked, **{key: stored[key] for key in TILING})
        self.is_by_rule = tissue_rule_of(stored) is not None and "regions" not in stored
        self.slide_mpp = slide_mpp
        self._records = self.store.records()
        originals = (record for record in self._records.values() if not record.copy_of)
        self._by_fingerprint = {record.fingerprint: record for record in originals}

    def record_of(self, source: Source, fingerprint: str) -> Record | None:
        """What the store knows of this slide, under its id or another."""
        named = self._records.get(source.id)
        if named and named.fingerprint == fingerprint and not named.copy_of:
            return named
        return self._by_fingerprint.get(fingerprint, named)

    def file_of(self, source: Source, fingerprint: str, mask: str | None) -> SlideFeatures | None:
        """The feature file that holds this slide's tiles, if any. It is an error if the slide has changed since."""
        record = self.record_of(source, fingerprint)
        slide_id = record.id if record else source.id
        mpp = source.mpp or (record.mpp if record and not source.has_mpp_cell else None)
        now = Record(slide_id, "", fingerprint=fingerprint, mask=mask, mpp=mpp, slide_mpp=self.slide_mpp)
        why_not = None
        for encoder in self.encoders:
            path = self.store.features_path(encoder, slide_id)
            if path.exists():
                file = SlideFeatures(path, slide_id)
                why_not = now.outdates(file.provenance) or (record.outdates(file.provenance) if record else None)
                if mask and not file.provenance.get("mask"):
                    why_not = "it was embedded without --masks"
                if not why_not:
                    return file
        if why_not:
            raise SlidewiseError(
                f"The tiles of {slide_id} in {self.store.root} do not suit {source.path}: {why_not}. "
                "Embed it again with --overwrite, or leave out --tiles-from."
            )
        return None


def _matching_folders(store: Store, names: list[str], asked: Settings) -> dict[str, dict[str, Any]]:
    """By name, the settings of those folders whose tiles are as the user asked. They must all have the same tiles."""
    stored = {name: store.settings_of(name) or {} for name in names}
    own = {name: each for name, each in stored.items() if each.get("weights_hash") not in (None, UNKNOWN_WEIGHTS)}
    if not own:
        raise SlidewiseError(
            f"{store.root} holds no tiles that `embed` cut. Those of imported features cannot be used."
        )
    given = [key for key in ("mpp", "tile") if is_given(asked, key)]
    given += [key for key in ("overlap", "min_tissue") if getattr(asked, key) != getattr(Settings(), key)]
    matching = {name: each for name, each in own.items() if all(each[key] == getattr(asked, key) for key in given)}
    if not matching:
        has = "; ".join(f"{name} has {_as_options(each, given)}" for name, each in own.items())
        raise SlidewiseError(
            f"{store.root} has no tiles with {_as_options(vars(asked), given)} ({has}). "
            "Leave out those options to take the store's, or leave out --tiles-from."
        )
    first, *others = matching
    if not all(share_tiles(matching[first], matching[other]) for other in others):
        raise SlidewiseError(
            f"The encoders in {store.root} have different tiles ({', '.join(matching)}). "
            f"Name the folder of one, as in --tiles-from {store.root / first}."
        )
    return matching


def _as_options(settings: dict[str, Any], keys: list[str]) -> str:
    return " ".join(f"--{key.replace('_', '-')} {settings[key]:g}" for key in keys)


def stored_tile_map(source: Source, file: SlideFeatures, settings: Settings) -> TileMap:
    """The tiles of a feature file. Of the slide, only the header is read."""
    attrs = file.attrs
    level = int(attrs["level"])
    with open_slide(*source.files) as slide:
        downsample = slide.levels[level].downsample
    width, height = np.rint(np.divide(tile_level0(attrs), downsample)).astype(int).tolist()
    coords = file.placed_coords()
    grid = Grid(level, downsample, width, height, np.rint(coords / downsample).astype(np.int64))
    tile_map = TileMap.of_grid(grid, settings)
    if (grid.corners % tile_map.lattice.step).any() or not np.array_equal(grid.coords, coords):
        raise SlideError("its stored tiles do not lie on the grid of the level that is read; embed it with --overwrite")
    return tile_map


def check_is_no_store(given: str | Path) -> None:
    """A store lacks what decides which slides may be trained on, so it is no input. Slides may lie in its folder."""
    path = Path(given)
    if not os.path.isdir(path / RECORDS):  # noqa: PTH112 - pathlib raises where access is denied
        return
    own = {*NOT_ENCODERS, *Store(path).encoders}
    if all(entry.name in own or entry.name.startswith(".") for entry in path.iterdir()):
        raise SlidewiseError(
            f"{given} is a store, which does not know which of its slides are held out for testing. "
            f"Name the slides or the manifest to train on, and add --tiles-from {given} to reuse its tiles."
        )

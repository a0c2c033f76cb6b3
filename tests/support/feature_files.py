"""Stores of synthetic features, written as `embed` writes them, for the search's tests and its benchmark."""

import json
import zlib
from contextlib import closing

import numpy as np

from slidewise.engine.store.records import Record, write_record
from slidewise.engine.store.store import create_store
from slidewise.engine.store.writer import FeatureWriter

ENCODER, TILE_PX, COLUMNS = "synthetic", 256, 100


def corner(row):
    return TILE_PX * (row % COLUMNS), TILE_PX * (row // COLUMNS)


def put_slide(root, slide_id, features, patient=None, dtype="float32", tile_height=TILE_PX, extent=None):
    store, mark = create_store(root), f"{zlib.crc32(np.ascontiguousarray(features[:64])):08x}"
    provenance = {"fingerprint": mark, "tiles": len(features), "dropped": 0, "doubts": [], "format": "svs"}
    attributes = {"provenance": json.dumps(provenance | {"settings": {"dtype": dtype}})}
    with closing(FeatureWriter(store.features_path(ENCODER, slide_id), features.shape[1], dtype)) as writer:
        writer.append(features)
        coords = np.stack(corner(np.arange(len(features))), 1) * (TILE_PX, tile_height) // TILE_PX
        sizes = {"patch_size_level0": TILE_PX, "patch_height_level0": tile_height}
        if extent:
            sizes |= {"level0_width": extent[0], "level0_height": extent[1]}
        writer.publish("coords", coords, sizes, attributes)
    record = Record(slide_id, f"{slide_id}.svs", "done", len(features), None, patient, mark, encoders=[ENCODER])
    write_record(store.record_path(slide_id), record)

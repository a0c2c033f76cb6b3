"""Small slides to embed, and ways to look into the store that results."""

import json
import tempfile
from functools import cache
from pathlib import Path

import h5py
import numpy as np

from slidewise.engine import Store
from slidewise.engine.sample.kidney import draw_kidney
from slidewise.engine.slides.svs import write_svs

SIDE = 1024


@cache
def pixels(variant):
    if variant == "glass":
        return np.full((SIDE, SIDE, 3), 243, np.uint8)
    return np.roll(pixels(0), 40 * variant, axis=0) if variant else draw_kidney(SIDE, SIDE, 0.5, seed=0).pixels


@cache
def slide_bytes(variant, mpp):
    with tempfile.TemporaryDirectory() as folder:
        return write_svs(Path(folder, "slide.svs"), pixels(variant), mpp, downsamples=(1, 4)).read_bytes()


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def slide(path, variant=0, mpp=0.5):
    """Slides of one variant are copies of each other."""
    return put(path, slide_bytes(variant, mpp))


def states(store, encoder=None):
    return {record.id: record.status for record in Store(store).status(encoder)}


def reasons(store, encoder=None):
    return {record.id: record.reason for record in Store(store).status(encoder)}


def served(store, encoder=None):
    return [found.id for found in Store(store).slides(encoder)]


def h5_path(store, slide_id):
    [path] = store.glob(f"*/{slide_id}.h5")
    return path


def read(store, slide_id, dataset="features"):
    with h5py.File(h5_path(store, slide_id)) as file:
        return file[dataset][:]


def provenance(store, slide_id):
    with h5py.File(h5_path(store, slide_id)) as file:
        return json.loads(file.attrs["provenance"])


def snapshot(store, pattern="*.h5"):
    """Differs once any such file has been written again."""
    return {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in store.rglob(pattern) if path.is_file()}

"""Put slides into an index, and take them out. Either counts against what was measured."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch

from slidewise.probes.search import quantiser
from slidewise.probes.search.catalogue import Catalogue, Entry
from slidewise.probes.search.index import Index, Manifest, import_faiss
from slidewise.probes.search.rows import blocks, draw_places, gather, unit
from slidewise.probes.search.view import View


def new_index(
    catalogue: Catalogue, asked: Manifest, compressed: bool, rng: np.random.Generator, device: torch.device
) -> Index:
    """An empty one, made for the slides of the catalogue."""
    faiss, entries = import_faiss(), list(catalogue.entries.values())
    tiles = sum(entry.tiles for entry in entries)

    def draw(count: int) -> np.ndarray:
        return rng.permutation(unit(gather(catalogue, entries, *draw_places(entries, count, rng))))

    if compressed:
        empty = quantiser.train(draw, tiles, int(rng.integers(2**31)), device)
    else:
        empty = faiss.IndexIDMap(faiss.IndexFlatIP(entries[0].width))
    return Index(empty, replace(asked, entries=[], firsts=[], trained_below=tiles, trained_tiles=tiles), [])


def drop_stale(index: Index, catalogue: Catalogue) -> int:
    """Remove the slides that have changed or gone, and return how many. The others get their present stamps."""
    faiss, manifest, view = import_faiss(), index.manifest, View(catalogue, index)
    kept = list(view.indexed.values())
    entries = [catalogue.entries[slide] for slide in view.indexed]
    if removed := len(manifest.entries) - len(kept):
        stale = ~view.allowed
        index.faiss.remove_ids(faiss.IDSelectorBitmap(len(stale), faiss.swig_ptr(stale)))
    patients = {entry.id: entry.patient for entry in entries}
    manifest.unmeasured += sum(old.tiles for old in manifest.entries if patients.get(old.id, ()) != old.patient)
    manifest.entries, manifest.firsts = entries, [manifest.firsts[number] for number in kept]
    index.means = [index.means[number] for number in kept]
    return removed


def add_slides(index: Index, catalogue: Catalogue, entries: Sequence[Entry], device: torch.device) -> Iterator[Entry]:
    """Yields each slide once it is in, when the index is fit to be written."""
    manifest = index.manifest
    add = quantiser.adder(index.faiss, device) if index.compressed else index.faiss.add_with_ids
    for entry in entries:
        number, total = manifest.next_first, np.zeros(entry.width)
        for block in blocks(catalogue, entry, quantiser.BLOCK_ROWS * entry.width):
            rows = unit(block, entry.id)
            add(rows, np.arange(number, number + len(rows)))
            number, total = number + len(rows), total + rows.sum(0)
        manifest.entries.append(entry)
        manifest.firsts.append(manifest.next_first)
        manifest.next_first, manifest.unmeasured = number, manifest.unmeasured + entry.tiles
        index.means.append(unit(total).astype(np.float32))
        yield entry

"""Put slides into an index, and take them out. Either counts as a change since its recall was measured."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from slidewise.engine.store.rows import gather_rows
from slidewise.kernels.arrays import ArrayDevice
from slidewise.probes.search import quantiser
from slidewise.probes.search.catalogue import Catalogue, CatalogueEntry
from slidewise.probes.search.index import Index, IndexManifest, import_faiss
from slidewise.probes.search.searcher import Searcher
from slidewise.probes.search.vectors import blocks, sample_tiles, unit


def new_index(
    catalogue: Catalogue, asked: IndexManifest, compressed: bool, rng: np.random.Generator, device: ArrayDevice
) -> Index:
    """An empty index with the kind and recall of `asked`. A `compressed` one is trained on the catalogue's tiles."""
    faiss = import_faiss()
    entries = list(catalogue.entries.values())
    tiles = sum(entry.tiles for entry in entries)

    def sample(count: int) -> np.ndarray:
        slides, rows = sample_tiles(entries, count, rng)
        return rng.permutation(unit(gather_rows(catalogue.all_rows, slides, rows)))

    if compressed:
        empty = quantiser.train(sample, tiles, int(rng.integers(2**31)), device)
    else:
        empty = faiss.IndexIDMap(faiss.IndexFlatIP(entries[0].width))
    manifest = replace(asked, entries=[], firsts=[], trained_below=tiles, trained_tiles=tiles)
    return Index(empty, manifest, means=[])


def drop_stale(index: Index, catalogue: Catalogue) -> int:
    """Remove the slides that have changed or gone, and return how many. The others get their present stamps."""
    faiss = import_faiss()
    manifest = index.manifest
    searcher = Searcher(catalogue, index)
    kept = list(searcher.indexed.values())
    removed = len(manifest.entries) - len(kept)
    if removed:
        stale = ~searcher.allowed
        index.faiss.remove_ids(faiss.IDSelectorBitmap(len(stale), faiss.swig_ptr(stale)))
    for old in manifest.entries:
        if old.id not in searcher.indexed or catalogue.entries[old.id].patient != old.patient:
            manifest.unmeasured += old.tiles
    manifest.entries = [catalogue.entries[slide] for slide in searcher.indexed]
    manifest.firsts = [manifest.firsts[number] for number in kept]
    index.means = [index.means[number] for number in kept]
    return removed


def add_slides(
    index: Index, catalogue: Catalogue, entries: Sequence[CatalogueEntry], device: ArrayDevice
) -> Iterator[CatalogueEntry]:
    """Add these slides one by one. Each is yielded once it is in, when the index is fit to be written."""
    manifest = index.manifest
    add = quantiser.adder(index.faiss, device) if index.compressed else index.faiss.add_with_ids
    for entry in entries:
        next_id = manifest.next_first
        total = np.zeros(entry.width)
        for block in blocks(catalogue, entry, quantiser.BLOCK_ROWS * entry.width):
            rows = unit(block, entry.id)
            add(rows, np.arange(next_id, next_id + len(rows)))
            next_id += len(rows)
            total += rows.sum(0)
        manifest.entries.append(entry)
        manifest.firsts.append(manifest.next_first)
        manifest.next_first = next_id
        manifest.unmeasured += entry.tiles
        index.means.append(unit(total).astype(np.float32))
        yield entry

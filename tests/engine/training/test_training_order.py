"""Where tiles lie and in what order they come, without any pixels."""

from collections import Counter

import numpy as np
import pytest

from slidewise.engine.training.data.order import EpochOrder
from slidewise.engine.training.data.tile_map import Lattice, TileMap


def order_of(sizes, batch, epoch=0):
    order = EpochOrder(np.cumsum(sizes) - sizes, sizes.astype(np.uint8), batch, 0, epoch)
    return [order.tiles_at(step, range(batch)) for step in range(order.steps)]


def test_any_blocks_and_batch_give_each_tile_at_most_once_and_free_every_run():
    rng = np.random.default_rng(0)
    for _ in range(30):
        sizes = rng.integers(1, rng.choice([2, 5, 26]), rng.integers(1, 150))
        batch = rng.integers(1, min(sizes.sum(), 40) + 1)
        seen, unfinished = [], Counter()
        for chosen in order_of(sizes, batch):
            seen += chosen.ids.tolist()
            unfinished.update(chosen.first.tolist())
            assert ((chosen.ids >= chosen.first) & (chosen.ids < chosen.first + chosen.count)).all()
            ended = [unfinished.pop(first) for first in chosen.first[chosen.last].tolist()]
            assert ended == chosen.count[chosen.last].tolist()
        assert len(set(seen)) == len(seen) == sizes.sum() // batch * batch
        assert max(seen) < sizes.sum()
        assert not unfinished


def test_a_batch_mixes_slides_as_a_full_shuffle_does_and_memory_is_bounded():
    rng = np.random.default_rng(0)
    sizes = rng.integers(10, 26, 4000)
    block = np.repeat(np.arange(len(sizes)), sizes)
    slide = block // 40
    steps = order_of(sizes, 64)
    ids = np.array([chosen.ids for chosen in steps])
    full = rng.permutation(len(slide))[: ids.size].reshape(ids.shape)

    def distinct(groups):
        return np.mean([len(set(group)) for group in groups.tolist()])

    assert distinct(slide[ids]) == pytest.approx(distinct(slide[full]), rel=0.02)
    assert distinct(block[ids[: len(ids) // 4 * 4].reshape(-1, 4 * 64)]) > 255  # nor do four steps share a block
    assert abs(np.corrcoef(np.arange(len(ids)), ids.mean(1))[0, 1]) < 0.35
    held = set()
    for chosen in steps:
        held.update(chosen.first.tolist())
        assert len(held) <= 256
        held.difference_update(chosen.first[chosen.last].tolist())


def test_places_keep_any_cells_and_know_their_neighbours():
    rng = np.random.default_rng(0)
    for side in range(1, 6):
        cells = np.argwhere(rng.random(rng.integers(1, 20, 2)) < 0.6)
        places, expected = TileMap.of(Lattice(0, (1, 1), (8, 8), (8, 8), side), cells), set(map(tuple, cells.tolist()))
        blocks, sizes = places.blocks()
        assert sizes.sum() == len(cells)
        assert set(map(tuple, places.cells(blocks).tolist())) == expected
        for cell in cells:
            touching = {other for other in expected if np.abs(cell - other).max() == 1}
            assert set(map(tuple, places.around(cell).tolist())) == touching

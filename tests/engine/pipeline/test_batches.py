from collections import Counter

import numpy as np
import pytest

from slidewise.engine.pipeline.batches import cut, slide_batches
from slidewise.engine.slides.images import ArrayLevel
from slidewise.engine.tissue.grid import Grid


@pytest.mark.parametrize("seed", range(40))
def test_each_chunk_is_decoded_once_and_every_tile_has_its_own_pixels(seed):
    rng = np.random.default_rng(seed)
    width, height = rng.integers(60, 200, 2).tolist()
    chunk, tile, step = (rng.integers(low, high, 2).tolist() for low, high in ((4, 70), (5, 50), (5, 60)))
    if seed % 8 == 0:
        tile = step = chunk = [16, 16]
    pixels = rng.integers(0, 256, (height, width, 3), np.uint8)
    level = ArrayLevel(width, height, *chunk, (1, 1), pixels)
    places = [(x, y) for y in range(0, height - tile[1] + 1, step[1]) for x in range(0, width - tile[0] + 1, step[0])]
    corners = np.array([place for place in places if rng.random() < 0.7] or places)

    held, decoded, tiles = {}, Counter(), []
    for batch in slide_batches(level, Grid(0, (1, 1), *tile, corners), int(rng.integers(1, 9))):
        decoded.update(batch.fresh)
        held |= {index: level.read(index) for index in batch.fresh}
        tiles += [cut(batch, row, held) for row in range(len(batch))]
        for index in batch.spent:
            del held[index]

    touched = {
        row * level.columns + column
        for x, y in corners.tolist()
        for row in range(y // chunk[1], (y + tile[1] - 1) // chunk[1] + 1)
        for column in range(x // chunk[0], (x + tile[0] - 1) // chunk[0] + 1)
    }
    assert decoded == dict.fromkeys(touched, 1)
    assert not held
    assert np.array_equal(tiles, [pixels[y : y + tile[1], x : x + tile[0]] for x, y in corners])

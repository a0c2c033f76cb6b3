"""Slides that are mosaics of real colon patches, so that the class of every tile is known."""

import numpy as np
from PIL import Image

from slidewise.engine.slides.svs import write_svs

PATCH_PX = 224


def write_mosaics(patches, folder, classes, slides, side, seed=0):
    """Write slides of `side` x `side` patches, and return each one's classes by x and y. No patch is used twice.

    The classes lie in slanted bands, and the first has a greater share on each later slide.
    """
    rng = np.random.default_rng(seed)
    unused = {name: list(rng.permutation(sorted((patches / name).iterdir()))) for name in classes}
    folder.mkdir(parents=True, exist_ok=True)
    truth = {}
    for number in range(slides):
        share = (number + 1) / (slides + 1)
        edges = np.linspace(share, 1, len(classes))
        cells = sorted(np.ndindex(side, side), key=lambda cell: 2 * cell[0] + cell[1])
        pixels = np.empty((side * PATCH_PX, side * PATCH_PX, 3), np.uint8)
        by_corner = truth[f"mosaic-{number}"] = {}
        for rank, (column, row) in enumerate(cells):
            name = classes[np.searchsorted(edges, (rank + 0.5) / len(cells))]
            x = column * PATCH_PX
            y = row * PATCH_PX
            pixels[y : y + PATCH_PX, x : x + PATCH_PX] = Image.open(unused[name].pop()).convert("RGB")
            by_corner[x, y] = name
        write_svs(folder / f"mosaic-{number}.svs", pixels, 0.5, downsamples=(1, 4))
    return truth

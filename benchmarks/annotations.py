"""Time the labelling of a slide's tiles from many synthetic polygons inside one outline.

Run it as `python -m benchmarks.annotations`. The slide grows with the polygons, so their density stays the same.
"""

import json
import math
import tempfile
import time
from pathlib import Path

import numpy as np

from slidewise.probes.cohort.aligned import Tiles
from slidewise.probes.cohort.annotations import Annotations, Annotator
from slidewise.probes.cohort.dataset import Origin

TILE_PX = 256
SPACING_PX = 350
RADIUS_PX = 110
VERTICES = 20


def feature(name: str, ring: list[list[float]]) -> dict:
    geometry = {"type": "Polygon", "coordinates": [[*ring, ring[0]]]}
    return {"type": "Feature", "geometry": geometry, "properties": {"classification": {"name": name}}}


def measure(count: int) -> None:
    across = math.ceil(math.sqrt(count))
    side = across * SPACING_PX
    centres = (np.mgrid[:across, :across].reshape(2, -1).T[:count] + 0.5) * SPACING_PX
    angles = np.linspace(0, 2 * np.pi, VERTICES, endpoint=False)
    circle = RADIUS_PX * np.stack([np.cos(angles), np.sin(angles)], axis=1)
    features = [feature("cortex", [[0, 0], [side, 0], [side, side], [0, side]])]
    features += [feature("glomerulus", (centre + circle).round(1).tolist()) for centre in centres]
    corners = np.mgrid[0:side:TILE_PX, 0:side:TILE_PX].reshape(2, -1).T
    slide = Tiles(Origin("slide", None, (TILE_PX, TILE_PX)), [], [], corners, (side, side))
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "slide.geojson").write_text(json.dumps({"type": "FeatureCollection", "features": features}))
        started = time.process_time()
        Annotator(Annotations(folder), ["slide"]).label(slide)
        print(f"{count:,} polygons, {len(corners):,} tiles: {time.process_time() - started:.1f} s of CPU time")


if __name__ == "__main__":
    for polygons in (2_000, 20_000, 200_000):
        measure(polygons)

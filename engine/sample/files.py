"""Write the synthetic sample: slides, annotations and a manifest with labels."""

import json
import os
from pathlib import Path
from typing import Any

import numpy as np

from slidewise.engine.core.atomic import temporary_beside, write_atomically
from slidewise.engine.core.errors import SlidewiseError, writing
from slidewise.engine.sample.kidney import Annotation, draw_kidney
from slidewise.engine.slides.svs import write_svs

MARK = "Slidewise synthetic sample"  # near the start of each slide and annotation file
MANIFEST_HEADER = "path,slide_id,patient_id,label"
SLIDE_UM = (1600, 1440)
SLIDE_MPPS = (0.5, 0.25)


def write_sample(folder: Path, slides: int = 4, seed: int = 0) -> list[Path]:
    """Write `slides/`, `annotations/` and `manifest.csv` under `folder`, and return the slides' paths.

    Args:
        folder: Where to write. Only the files of an earlier sample are replaced.
        slides: How many slides to draw. Every second one has scarred glomeruli.
        seed: The same seed gives the same slides.
    """
    names = [f"synthetic-{index + 1:02d}" for index in range(slides)]
    paths = [folder / "slides" / f"{name}.svs" for name in names]
    outlines = [folder / "annotations" / f"{name}.geojson" for name in names]
    manifest = folder / "manifest.csv"
    rows = [MANIFEST_HEADER]
    for path in (*paths, *outlines, manifest):
        with writing(path):
            if os.path.lexists(path) and not _is_sample_file(path):
                raise SlidewiseError(f"{path} exists and is not part of the synthetic sample: choose another folder")
    for index, name in enumerate(names):
        sclerotic = index % 2 == 1
        mpp = SLIDE_MPPS[index // 2 % 2]  # so that scale says nothing about the label
        width, height = (round(um / mpp) for um in SLIDE_UM)
        slide_seed = int(np.random.SeedSequence([seed, index]).generate_state(1)[0])
        drawing = draw_kidney(width, height, mpp, slide_seed, sclerotic=sclerotic, pen=index == 1)
        with temporary_beside(paths[index]) as temporary:
            write_svs(temporary, drawing.pixels, mpp, note=MARK).replace(paths[index])
        write_atomically(outlines[index], json.dumps(as_geojson(drawing.annotations)).encode())
        rows.append(f"slides/{name}.svs,{name},{name}-case,{'sclerotic' if sclerotic else 'normal'}")
    write_atomically(manifest, "\n".join([*rows, ""]).encode())
    return paths


def _is_sample_file(path: Path) -> bool:
    """Whether an earlier `write_sample` wrote this file."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(4096).decode("latin-1")
    if path.suffix != ".csv":
        return MARK in start
    header, *rows = path.read_text("latin-1").splitlines() or [""]
    return header == MANIFEST_HEADER and all(row.startswith("slides/synthetic-") for row in rows)


def as_geojson(annotations: tuple[Annotation, ...]) -> dict[str, Any]:
    """The annotations as QuPath exports them."""
    features = []
    for annotation in annotations:
        ring = annotation.outline.round(1).tolist()
        geometry = {"type": "Polygon", "coordinates": [[*ring, ring[0]]]}
        properties = {"objectType": "annotation", "classification": {"name": annotation.name}}
        features.append({"type": "Feature", "geometry": geometry, "properties": properties})
    return {"type": "FeatureCollection", "description": MARK, "features": features}

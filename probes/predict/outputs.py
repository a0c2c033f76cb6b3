"""What `predict` writes for every kind of model: a row for each input, and each slide's table, GeoJSON and overlay."""

import csv
import io
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import shapely
from PIL import Image

from slidewise.engine.core.atomic import remove, write_atomically
from slidewise.engine.core.errors import SlidewiseError
from slidewise.engine.core.text import printable
from slidewise.engine.store.records import Status
from slidewise.probes.predict.geojson import Shape, write_geojson
from slidewise.probes.report.files import csv_bytes
from slidewise.probes.report.overlays import GREEN, Overlay

TABLE = "predictions.csv"
PATCHES = "patches.csv"
PATIENTS = "patients.csv"
TILES = "tiles"
GEOJSON = "geojson"
OVERLAYS = "overlays"
DETECTIONS = "detections"
REGIONS = "regions"
SEGMENTATIONS = "segmentations"
SUFFIXES = {
    GEOJSON: ".geojson",
    OVERLAYS: ".jpg",
    TILES: ".csv",
    DETECTIONS: ".csv",
    REGIONS: ".csv",
    SEGMENTATIONS: ".png",
}


@dataclass(frozen=True)
class Prediction:
    """What became of one input: its row in predictions.csv."""

    slide_id: str
    patient_id: str | None
    status: Status
    reason: str | None = None  # why it is not done
    values: Mapping[str, Any] = field(default_factory=dict)  # by column: classes, probabilities, counts or areas
    fingerprints: Sequence[str] = ()  # of what was read, by which training data is recognised
    warnings: Sequence[str] = ()  # about this input alone
    reported: bool = False  # whether the observer has already heard that it is not done
    seen: bool | None = None  # whether the model was trained on it or on its patient; None where that cannot be told
    seen_by_encoder: bool = False  # whether it was in the encoder's self-supervised training
    patch_fingerprints: Sequence[str] = ()  # of the stored patches, where the input is a folder of them


@dataclass(frozen=True)
class TileScores:
    """A model's output for some tiles or patches."""

    columns: Sequence[str]
    values: np.ndarray  # (N, columns)
    classes: Sequence[str] = ()  # where the values are these classes' probabilities, and not attention

    @classmethod
    def of_classes(cls, probabilities: np.ndarray, classes: Sequence[str]) -> "TileScores":
        """From a classifier's (N, classes) probabilities."""
        return cls([f"p_{name}" for name in classes], probabilities, classes)

    @property
    def header(self) -> list[str]:
        """The names of the cells that `rows` gives."""
        return ["predicted", *self.columns] if self.classes else list(self.columns)

    def labels(self) -> list[str | None]:
        """Each tile's likeliest class, or None for attention."""
        return [self.classes[code] if self.classes else None for code in self.values.argmax(1).tolist()]

    def rows(self) -> Iterator[list[Any]]:
        """Each tile's cells in a table."""
        for label, values in zip(self.labels(), self.values.tolist(), strict=True):
            rounded = [float(f"{value:.6g}") for value in values]
            yield [label, *rounded] if self.classes else rounded


def class_shares(probabilities: np.ndarray, classes: Sequence[str]) -> dict[str, Any]:
    """The number of tiles, and the share of them that each class gets."""
    counts = np.bincount(probabilities.argmax(1), minlength=len(classes)).tolist()
    total = len(probabilities)
    shares = {f"share_{name}": count / max(total, 1) for name, count in zip(classes, counts, strict=True)}
    return {"tiles": total} | shares


class SlideOutputs:
    """Writes the files of one slide. Positions are in its level-0 pixels.

    Args:
        out: The folder of predictions.
        slide_id: The slide's id, which names its files.
        kinds: The folders, out of `SUFFIXES`, in which this model writes.
    """

    def __init__(self, out: Path, slide_id: str, kinds: Iterable[str]) -> None:
        self.bounds: Sequence[int] | None = None  # the scanned area, from whose corner the GeoJSON counts
        self.paths = {kind: out / kind / f"{slide_id}{SUFFIXES[kind]}" for kind in kinds}

    def existing(self) -> list[str]:
        """The kinds of file that the slide has."""
        return [kind for kind, path in self.paths.items() if path.exists()]

    def remove(self) -> None:
        """Delete the slide's files."""
        remove(*self.paths.values())

    def write_rows(self, scores: TileScores) -> None:
        """Write the scores of tiles that have no coordinates, by their rows in the features."""
        rows = ([row, *cells] for row, cells in enumerate(scores.rows()))
        write_atomically(self.paths[TILES], csv_bytes(["row", *scores.header], rows))

    def write_tiles(
        self,
        corners: np.ndarray,
        size: tuple[int, int],
        scores: TileScores,
        overlay: Overlay,
        ranks: np.ndarray | None = None,
    ) -> None:
        """Write the tiles' classes or, where `ranks` gives each tile's rank in its bag, their attention."""
        rows = ([*corner, *size, *cells] for corner, cells in zip(corners.tolist(), scores.rows(), strict=True))
        write_atomically(self.paths[TILES], csv_bytes(["x", "y", "width", "height", *scores.header], rows))

        names = list(scores.columns)
        values = scores.values
        if ranks is None:
            overlay.class_map(corners, size, values, scores.classes)
        else:
            overlay.heatmap(corners, size, ranks)
            names.append("attention_rank")
            values = np.column_stack([values, ranks])
        boxes = shapely.box(*corners.T, *(corners + size).T)
        shapes = (
            Shape(box, "tile", label, dict(zip(names, measurements, strict=True)))
            for box, label, measurements in zip(boxes, scores.labels(), values.tolist(), strict=True)
        )
        write_geojson(self.paths[GEOJSON], shapes, scores.classes, self.bounds)
        write_atomically(self.paths[OVERLAYS], overlay.jpeg())

    def write_detections(
        self, corners: np.ndarray, codes: np.ndarray, scores: np.ndarray, classes: Sequence[str], overlay: Overlay
    ) -> None:
        """Write boxes, given as (N, 4) x1, y1, x2, y2, with each one's class number and score."""
        centres = ((corners[:, :2] + corners[:, 2:]) / 2).round(2)
        corners = corners.round(2)
        names = [classes[code] for code in codes]
        numbers = np.column_stack([centres, corners, scores.astype(float).round(4)]).tolist()
        rows = ([name, *row] for name, row in zip(names, numbers, strict=True))
        write_atomically(self.paths[DETECTIONS], csv_bytes(("class", "x", "y", "x1", "y1", "x2", "y2", "score"), rows))
        shapes = (
            Shape(shapely.box(*box), "detection", name, {"score": score})
            for box, name, score in zip(corners, names, scores, strict=True)
        )
        write_geojson(self.paths[GEOJSON], shapes, classes, self.bounds)
        overlay.class_boxes(corners, codes, classes)
        write_atomically(self.paths[OVERLAYS], overlay.jpeg())

    def write_regions(
        self, regions: Iterable[shapely.MultiPolygon], name: str, pixel_um2: float | None, overlay: Overlay
    ) -> list[float]:
        """Write the regions of the class `name` as they come, without holding them. Returns their areas in pixels.

        The table has a row for each region, and the GeoJSON a polygon for each of its parts.
        """
        rows = []

        def shapes() -> Iterator[Shape]:
            for region in regions:
                x, y = np.round(region.centroid.coords[0], 1).tolist()
                area_um2 = round(region.area * pixel_um2, 1) if pixel_um2 else None
                rows.append((x, y, round(region.area, 1), area_um2))
                for part in region.geoms:
                    overlay.polygon(part, GREEN)
                    yield Shape(part, "detection", name, {"area_um2": part.area * pixel_um2} if pixel_um2 else {})

        write_geojson(self.paths[GEOJSON], shapes(), [name], self.bounds)
        write_atomically(self.paths[REGIONS], csv_bytes(("x", "y", "area_px", "area_um2"), rows))
        write_atomically(self.paths[OVERLAYS], overlay.jpeg())
        return [area_px for _, _, area_px, _ in rows]

    def write_mask(self, mask: np.ndarray) -> None:
        """Write an (H, W) bool segmentation as a PNG of 0 and 255."""
        png = io.BytesIO()
        Image.fromarray(mask * np.uint8(255)).save(png, "PNG")
        write_atomically(self.paths[SEGMENTATIONS], png.getvalue())


@dataclass
class PatchTable:
    """patches.csv, which all patch images share."""

    header: list[str] = field(default_factory=list)
    rows: list[list[Any]] = field(default_factory=list)

    def add(self, paths: Iterable[Path], scores: TileScores) -> None:
        """Add a row for each patch."""
        self.header = ["path", *scores.header]
        self.rows += ([str(path), *cells] for path, cells in zip(paths, scores.rows(), strict=True))

    def keep_earlier(self, table: Path, redone: Iterable[Path]) -> None:
        """Start from the rows of an earlier run's `table`, apart from those of the patches that are `redone`."""
        if not table.exists():
            return
        try:
            header, *rows = csv.reader(table.read_text("utf-8").splitlines(), quoting=csv.QUOTE_NONNUMERIC)
        except (OSError, ValueError, csv.Error) as error:
            raise SlidewiseError(f"{table} has been changed, so cannot be added to: choose another --out.") from error
        replaced = {printable(str(path)) for path in redone}
        self.header = header
        self.rows = [row for row in rows if row and row[0] not in replaced]

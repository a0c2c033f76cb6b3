"""One imported slide, as the store's own feature file."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from slidewise.engine.core.atomic import atomic_file
from slidewise.engine.core.text import as_utf8
from slidewise.engine.store.features import SlideFeatures
from slidewise.engine.store.importing.files import FoundFile
from slidewise.engine.store.importing.slides import LinkedSlide
from slidewise.engine.store.importing.tools import ToolFile
from slidewise.engine.store.importing.units import Placement
from slidewise.engine.store.layout import MPP_AT_1X
from slidewise.engine.store.records import Provenance, doubts_to_store
from slidewise.engine.store.writer import Rows, finite_rows, write_feature_file


@dataclass(frozen=True)
class Converted:
    """All that goes into the feature file of the slide `id`, in the store's folder `name`."""

    id: str
    name: str
    found: FoundFile
    file: ToolFile
    slide: LinkedSlide | None
    placement: Placement | None
    slide_mpp: float | None  # the user's, which counts where there is no slide
    doubts: list[str]

    @cached_property
    def provenance(self) -> Provenance:
        """The file's header, as it reads back from JSON."""
        values = self.file.features.fingerprint
        provenance: Provenance = {
            "fingerprint": self.slide.fingerprint if self.slide else values,
            "tiles": self.file.features.shape[0],
            "dropped": 0,
            **self._slide_facts(),
            **doubts_to_store(self.doubts),
            "encoder": self.name,
            "settings": self.file.settings(self.name),
            "imported": {
                "tool": self.file.tool,
                "encoder": self.file.encoder,
                "name": self.found.name,
                "values": values,
                "stamp": self.file.features.stamp,
                "placed": self.placement is not None,
            },
        }
        return json.loads(json.dumps(provenance))

    @cached_property
    def coords(self) -> np.ndarray | None:
        """(N, 2) int64 level-0 pixels, if the tiles have places."""
        return np.rint(self.placement.corners).astype(np.int64) if self.placement else None

    @property
    def tile_microns(self) -> float | None:
        """A tile's true width, if its size and the slide's scale are both known."""
        mpp = self.provenance.get("slide_mpp")
        return float(self.placement.sides[0] * mpp[0]) if self.placement and mpp else None

    def is_stored_as(self, stored: SlideFeatures) -> bool:
        """Whether writing would only give this stored file again, apart from the stamp of the tool's file."""
        restamped = stored.provenance["imported"] | {"stamp": self.file.features.stamp}
        if stored.provenance | {"imported": restamped} != self.provenance:
            return False
        if self.coords is None:
            return True
        attrs = stored.attrs
        has_same_sizes = all(attrs.get(key) == value for key, value in self._coords_attributes().items())
        return has_same_sizes and np.array_equal(stored.placed_coords(), self.coords)

    def write(self, path: Path) -> None:
        """Copy the features into the file, which takes its name only when it is whole."""
        dtype = self.file.dtype
        blocks = (finite_rows(block, dtype) for block in self.file.features.blocks())
        attributes: dict[str, Any] = {"provenance": json.dumps(self.provenance)}
        if self.placement and self.slide:
            attributes["level"] = self.slide.level_for(self.placement.sides.min() / self.placement.tile_px)
        if self.placement and self.tile_microns:
            attributes["mpp"] = self.tile_microns / self.placement.tile_px
        datasets = {} if self.coords is None else {"coords": self.coords}
        rows = Rows(self.file.features.shape, dtype, blocks)
        with atomic_file(path) as file:
            write_feature_file(file, rows, attributes, datasets, {"coords": self._coords_attributes()})

    def _slide_facts(self) -> dict[str, Any]:
        if self.slide is None:
            given = {"slide_mpp": [self.slide_mpp] * 2, "mpp_source": "--slide-mpp"}
            return given if self.slide_mpp else {}
        facts = {"format": self.slide.format, "bounds": self.slide.bounds}
        return facts | ({"slide_mpp": self.slide.mpp, "mpp_source": self.slide.mpp_source} if self.slide.mpp else {})

    def _coords_attributes(self) -> dict[str, Any]:
        placement = self.placement
        if placement is None:
            return {}
        size: Any = self.slide.size if self.slide else placement.slide_size
        if size is None:  # all that is known of the slide is that it holds the tiles
            size = placement.corners.max(axis=0) + placement.sides
        width, height = np.rint(placement.sides).astype(int).tolist()
        attributes = {
            "patch_size": placement.tile_px,
            "patch_size_level0": width,
            "patch_height_level0": height,
            "name": as_utf8(self.id),
            "level0_width": round(size[0]),
            "level0_height": round(size[1]),
        }
        if "mpp" in self.file.scale:
            target = MPP_AT_1X / self.file.scale["mpp"]
            attributes |= {"target_magnification": target, "level0_magnification": target * width / placement.tile_px}
        return attributes

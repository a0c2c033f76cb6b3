"""Slides in, features out: `embed`, `inspect`, `Store` and `export`. And `train`, for encoders."""

from typing import TYPE_CHECKING

from slidewise.engine.core.allocator import allow_memory_recycling
from slidewise.engine.core.errors import SlidewiseError
from slidewise.engine.core.lazy import lazy_names
from slidewise.engine.core.progress import Notice, Observer
from slidewise.engine.core.settings import Runtime, Settings

if TYPE_CHECKING:
    from slidewise.engine.encoders.encoder import Encoder
    from slidewise.engine.inspection import inspect
    from slidewise.engine.pipeline.embedder import Embedder, embed
    from slidewise.engine.pipeline.report import Report
    from slidewise.engine.pipeline.retile import retile
    from slidewise.engine.slides.base import Slide
    from slidewise.engine.slides.formats import open_slide
    from slidewise.engine.store.bag_dataset import BagDataset
    from slidewise.engine.store.export import export
    from slidewise.engine.store.importing.run import import_features
    from slidewise.engine.store.importing.settings import Units
    from slidewise.engine.store.relink import Relinked, relink
    from slidewise.engine.store.store import Store
    from slidewise.engine.store.tile_dataset import TileDataset
    from slidewise.engine.training.runs.report import Run, Verdict
    from slidewise.engine.training.runs.run import train
    from slidewise.engine.training.settings import Hardware, Training

__all__ = [
    "BagDataset",
    "Embedder",
    "Encoder",
    "Hardware",
    "Notice",
    "Observer",
    "Relinked",
    "Report",
    "Run",
    "Runtime",
    "Settings",
    "Slide",
    "SlidewiseError",
    "Store",
    "TileDataset",
    "Training",
    "Units",
    "Verdict",
    "allow_memory_recycling",
    "embed",
    "export",
    "import_features",
    "inspect",
    "open_slide",
    "relink",
    "retile",
    "train",
]

_MODULES = {
    "Embedder": "pipeline.embedder",
    "Encoder": "encoders.encoder",
    "embed": "pipeline.embedder",
    "Report": "pipeline.report",
    "Slide": "slides.base",
    "open_slide": "slides.formats",
    "retile": "pipeline.retile",
    "relink": "store.relink",
    "Relinked": "store.relink",
    "Store": "store.store",
    "export": "store.export",
    "import_features": "store.importing.run",
    "Units": "store.importing.settings",
    "BagDataset": "store.bag_dataset",
    "TileDataset": "store.tile_dataset",
    "inspect": "inspection",
    "Hardware": "training.settings",
    "Training": "training.settings",
    "Run": "training.runs.report",
    "Verdict": "training.runs.report",
    "train": "training.runs.run",
}
__getattr__ = lazy_names(__name__, _MODULES)

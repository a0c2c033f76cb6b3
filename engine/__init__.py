"""Slides in, features out: `embed`, `inspect`, `Store` and `export`.

Names are imported when first used, so that the command line starts at once.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from slidewise.engine.errors import SlidewiseError
from slidewise.engine.settings import Runtime, Settings

if TYPE_CHECKING:
    from slidewise.engine.inspection import inspect
    from slidewise.engine.pipeline.embedder import Embedder, embed
    from slidewise.engine.pipeline.report import Observer, Report
    from slidewise.engine.store.export import export
    from slidewise.engine.store.store import Store

__all__ = [
    "Embedder",
    "Observer",
    "Report",
    "Runtime",
    "Settings",
    "SlidewiseError",
    "Store",
    "embed",
    "export",
    "inspect",
]

_MODULES = {
    "Embedder": "pipeline.embedder",
    "embed": "pipeline.embedder",
    "Observer": "pipeline.report",
    "Report": "pipeline.report",
    "Store": "store.store",
    "export": "store.export",
    "inspect": "inspection",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)

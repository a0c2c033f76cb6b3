"""Search a store by example: `Archive` answers queries, and `build_index` makes them quick.

Names are imported when first used, so that the command line starts at once.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from slidewise.probes.search.settings import Exclude, Indexing

if TYPE_CHECKING:
    from slidewise.probes.search.archive import Archive as Archive
    from slidewise.probes.search.build import IndexReport as IndexReport
    from slidewise.probes.search.build import build_index as build_index
    from slidewise.probes.search.view import Hit as Hit

_MODULES = {"Archive": "archive", "Hit": "view", "IndexReport": "build", "build_index": "build"}
__all__ = ["Exclude", "Indexing"]
__all__ += list(_MODULES)


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

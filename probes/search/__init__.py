"""Search a store by example: `Archive` answers queries, and `build_index` makes them quick."""

from typing import TYPE_CHECKING

from slidewise.engine.core.lazy import lazy_names
from slidewise.probes.search.settings import Exclude, Indexing

if TYPE_CHECKING:
    from slidewise.probes.search.archive import Archive as Archive
    from slidewise.probes.search.build import IndexReport as IndexReport
    from slidewise.probes.search.build import build_index as build_index
    from slidewise.probes.search.hits import Hit as Hit

_MODULES = {"Archive": "archive", "Hit": "hits", "IndexReport": "build", "build_index": "build"}
__all__ = ["Exclude", "Indexing"]
__all__ += list(_MODULES)
__getattr__ = lazy_names(__name__, _MODULES)

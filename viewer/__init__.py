"""A store in a browser: `with serve(store) as address: ...`.

The server is imported when first used, so that the command line starts at once, and without the `viewer` extra.
"""

from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from slidewise.engine.core.errors import missing_extra

if TYPE_CHECKING:
    from slidewise.viewer.server import serve

__all__ = ["serve"]

_NEEDED = {"fastapi": "FastAPI", "uvicorn": "uvicorn", "xstatic": "Leaflet", "xstatic.pkg.leaflet": "Leaflet"}


def __getattr__(name: str) -> Any:
    if name != "serve":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    for module, package in _NEEDED.items():
        if find_spec(module) is None:
            raise missing_extra(package, "viewer")
    from slidewise.viewer.server import serve

    return serve

"""Name the runs and layers that the viewer was started with, whatever order they were given in."""

from collections.abc import Sequence
from pathlib import Path

from slidewise.engine.core.paths import user_path
from slidewise.engine.core.text import as_utf8


def named_paths(given: Sequence[str | Path]) -> dict[str, Path]:
    """Each path under the shortest ending that no other has: `run`, or else `fold1/run` and `fold2/run`."""
    paths = list(dict.fromkeys(user_path(path).resolve() for path in given))
    named = {}
    for path in paths:
        length = 1
        while any(other != path and other.parts[-length:] == path.parts[-length:] for other in paths):
            length += 1
        named[as_utf8(Path(*path.parts[-length:]).as_posix())] = path
    return named

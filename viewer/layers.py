"""The user's own scores for each tile, from the folders that `--layer` names."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from slidewise.engine.core.errors import SlidewiseError
from slidewise.engine.core.text import as_utf8
from slidewise.engine.store.layers import Layer, read_layer
from slidewise.engine.store.store import names_below
from slidewise.probes.search.catalogue import digest
from slidewise.viewer.catalog import Catalog, Entry, UnknownError
from slidewise.viewer.names import named_paths
from slidewise.viewer.overlays import Values


class Layers:
    """A layer's file is read at each request, so that scores that are saved again show without a restart.

    Args:
        catalog: The slides.
        folders: The layers. One that scores none of the slides is refused.
    """

    def __init__(self, catalog: Catalog, folders: Sequence[str | Path] = ()) -> None:
        self._folders = named_paths(folders)
        self.descriptions: list[dict[str, Any]] = []
        for name, folder in self._folders.items():
            layer = _first_slide(folder, catalog)
            self.descriptions.append(
                {"name": name, "id": digest(str(folder))[:6], "columns": layer.columns, "isClasses": layer.is_classes}
            )

    def scores(self, entry: Entry, name: str) -> Values:
        """The slide's scores, with the names of their columns. A slide that the layer lacks has none."""
        if name not in self._folders:
            raise UnknownError("The viewer was started without that --layer.")
        layer = read_layer(self._folders[name], entry.features)
        if layer is None:
            return Values(np.empty((len(entry.features), 0)), {"names": []})
        return Values(layer.values, {"names": layer.columns, "limits": layer.limits})


def _first_slide(folder: Path, catalog: Catalog) -> Layer:
    """The scores of the first slide that can be read, whose columns the page offers."""
    if not folder.is_dir():
        raise SlidewiseError(f"The layer {folder} is not a folder, or does not exist.")
    problem = f"{folder} holds no scores of any slide in {catalog.store.root}."
    for name in sorted(set(map(as_utf8, names_below(folder, ".npz"))).intersection(catalog.scan())):
        try:
            layer = read_layer(folder, catalog.entry(name).features)
        except SlidewiseError as error:
            problem = str(error)
            continue
        if layer:
            return layer
    raise SlidewiseError(problem)

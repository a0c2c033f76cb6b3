"""The folder of predictions. It belongs to one model and one source, so that no file in it is another's."""

import hashlib
import json
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from slidewise.engine.core.atomic import write_atomically
from slidewise.engine.core.errors import SlidewiseError
from slidewise.probes.report.files import GENERATOR, check_folder
from slidewise.probes.scoring.saved import SavedModel

FORMAT_VERSION = 1
ABOUT, STORE, TABLE, PATCHES = "predictions.json", "store", "predictions.csv", "patches.csv"
TILES, GEOJSON, OVERLAYS = "tiles", "geojson", "overlays"


@dataclass(frozen=True)
class Predictions:
    table: Path  # a row for each input
    done: int
    failed: dict[str, str]  # the reasons, by id
    warnings: list[str]


class Folder:
    """Refuses at once what `claim` could not take."""

    def __init__(self, out: Path, model: SavedModel, store: Path | None) -> None:
        self.out = out
        own_store = store is None or store.resolve() == (out / STORE).resolve()
        self._about: dict[str, Any] = {
            "generator": GENERATOR,
            "format_version": FORMAT_VERSION,
            "task": model.task,
            "encoder": model.encoder,
            "classes": model.classes,
            "model_sha256": hashlib.sha256(model.as_bytes()).hexdigest(),
            "store": None if own_store or store is None else str(store.resolve()),
        }
        check_folder(out, ())
        with suppress(OSError, ValueError, LookupError, TypeError):
            earlier = json.loads((out / ABOUT).read_bytes())
            if earlier["model_sha256"] != self._about["model_sha256"]:
                reuse = f" To reuse its features, give {out / STORE} as the input." * (out / STORE).is_dir()
                raise SlidewiseError(f"{out} holds the predictions of another model: choose another --out.{reuse}")
            if earlier["store"] != self._about["store"]:
                raise SlidewiseError(
                    f"{out} holds predictions for {earlier['store'] or out / STORE}: choose another --out."
                )
            return
        for name in (ABOUT, TABLE, PATCHES, TILES, GEOJSON, OVERLAYS):
            if os.path.lexists(out / name):
                raise SlidewiseError(f"{out / name} exists and was not written by `predict`: choose another --out.")

    def claim(self, warnings: list[str] | None = None) -> None:
        """Before the first file is written, and again with the warnings after the last."""
        about = self._about | {"finished": warnings is not None, "warnings": warnings or []}
        write_atomically(self.out / ABOUT, json.dumps(about, indent=1).encode() + b"\n")

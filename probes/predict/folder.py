"""The folder of predictions. It belongs to one model and one source of features, so that no file in it is another's."""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from slidewise.engine.core.errors import SlidewiseError
from slidewise.engine.core.progress import code_of
from slidewise.engine.core.run_folder import Manifest, RunFolder
from slidewise.probes.predict.outputs import PATCHES, SUFFIXES, TABLE
from slidewise.probes.report.folder import GENERATOR, unlisted_manifest
from slidewise.probes.scoring.saved import SavedModel

FORMAT_VERSION = 1
ABOUT = "predictions.json"
STORE = "store"  # the features of new slides
RECORDS = "records"  # what a fine-tuned model has done, input by input


class PredictionFolder(RunFolder):
    """The run folder of `predict`.

    Args:
        path: The folder, which need not exist.
        model: The model that is applied. A folder with another model's predictions is refused.
        store: The store that the user gave as the input, if any.
        outputs: The folders that this kind of prediction writes.
        began_store: Says whether a `store` in a folder that holds nothing else is one that this same call began.
            Version 0.2.0 marked a folder as its own only after it had embedded the slides.
    """

    def __init__(
        self, path: Path, model: SavedModel, store: Path | None, outputs: Sequence[str], began_store: Callable[[], bool]
    ) -> None:
        super().__init__(path, "predict", [ABOUT, TABLE, PATCHES, *outputs], self._read_released)
        self._began_store = began_store
        is_elsewhere = store is not None and store.resolve() != (path / STORE).resolve()
        self._job = {
            "model_sha256": hashlib.sha256(model.as_bytes()).hexdigest(),
            "store": str(store.resolve()) if store and is_elsewhere else None,
        }
        self._about = {"generator": GENERATOR, "format_version": FORMAT_VERSION}
        self._about |= {"task": model.task, "encoder": model.encoder, "classes": model.classes, **self._job}

    def __enter__(self) -> Self:
        super().__enter__()
        try:
            self._refuse_other_job(self.earlier.job if self.earlier else self._job)
            self.check_job(self._job)
        except BaseException:
            self.__exit__()
            raise
        return self

    def start(self) -> None:
        """Mark the folder as this job's, and as unfinished. Call it before the first prediction is written."""
        with self.open(ABOUT) as file:
            file.write(self._about_bytes(False, []))

    def finish(self, tables: Mapping[str, bytes], warnings: Sequence[str]) -> None:
        """Write the files that cover all inputs, and mark the folder as finished."""
        self.publish({**tables, ABOUT: self._about_bytes(True, warnings)})

    def _about_bytes(self, finished: bool, warnings: Sequence[str]) -> bytes:
        codes = [code_of(warning) for warning in warnings]
        about = self._about | {"finished": finished, "warnings": warnings, "warning_codes": codes}
        return json.dumps(about, indent=1).encode() + b"\n"

    def _refuse_other_job(self, job: Mapping[str, Any]) -> None:
        own_store = self.path / STORE
        if job.get("model_sha256") != self._job["model_sha256"]:
            message = f"{self.path} holds the predictions of another model: choose another --out."
            if own_store.is_dir():
                message += f" To reuse its features, give {own_store} as the input."
            raise SlidewiseError(message)
        if job.get("store") != self._job["store"]:
            source = job.get("store") or own_store
            raise SlidewiseError(f"{self.path} holds predictions for {source}: choose another --out.")

    def _read_released(self, path: Path) -> Manifest | None:
        with suppress(OSError, ValueError, LookupError, TypeError):
            about = json.loads((path / ABOUT).read_bytes())
            job = {key: about[key] for key in self._job}
            outputs = [ABOUT, TABLE, PATCHES, RECORDS, *SUFFIXES]
            if job["store"] is None:
                outputs.append(STORE)
            return Manifest("predict", job, outputs, [ABOUT, TABLE, PATCHES], about["finished"])
        other = unlisted_manifest(path)
        if other and other.command != "predict":
            return other
        contents = {entry.name for entry in path.iterdir()} - {self._claim.path.name}
        if contents == {STORE} and self._began_store():
            return Manifest("predict", self._job, [STORE])
        return None

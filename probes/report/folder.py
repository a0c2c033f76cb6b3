"""The run folder of the commands that write a report: `probe`, `mil`, `finetune` and `study`."""

import json
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

import numpy as np

from slidewise.engine.core.errors import SlidewiseError
from slidewise.engine.core.progress import Notice, Observer, code_of
from slidewise.engine.core.run_folder import Manifest, RunFolder
from slidewise.engine.core.text import some
from slidewise.probes.scoring.saved import MODELS, SUFFIX

GENERATOR = "Slidewise"
RESULTS = "results.json"
TABLE = "results.csv"
PAGE = "report.html"

# How a folder without a manifest tells which command wrote it: by a key under "probes" in results.json,
# or by a file that only that command writes.
COMMANDS_BY_PROBE = {"mil": "mil", "classify": "finetune", "detect": "finetune", "segment": "finetune"}
COMMANDS_BY_FILE = {"runs/held out.json": "study", "checkpoint.safetensors": "finetune", "predictions.json": "predict"}


def unlisted_manifest(path: Path) -> Manifest | None:
    """What a folder of version 0.2.0, which wrote no manifests, holds. None if it holds no such run."""
    document = _read_results(path)
    if document:
        commands = [COMMANDS_BY_PROBE[probe] for probe in document["probes"] if probe in COMMANDS_BY_PROBE]
        command = "study" if "ranking" in document else next(iter(commands), "probe")
        return Manifest(command, published=[RESULTS, *document["files"]], finished=True)
    for name, command in COMMANDS_BY_FILE.items():
        with suppress(OSError):
            if (path / name).is_file():
                return Manifest(command)
    return None


class ReportFolder(RunFolder):
    """A run folder with results.json, results.csv and report.html, in which no saved model is deleted unasked.

    Args:
        path: The folder, which need not exist.
        command: The command's name. A folder that another command wrote is refused.
        outputs: The other files and folders that the command may write, apart from figures and models.
        read_unlisted: Recognises a folder without a manifest.
    """

    def __init__(
        self,
        path: str | Path,
        command: str,
        outputs: Iterable[str] = (),
        read_unlisted: Callable[[Path], Manifest | None] = unlisted_manifest,
    ) -> None:
        super().__init__(path, command, [RESULTS, TABLE, PAGE, *outputs], read_unlisted)
        self._may_delete_models = False

    def __enter__(self) -> Self:
        super().__enter__()
        if (self.path / RESULTS).exists() and not _read_results(self.path):
            self.__exit__()
            raise SlidewiseError(
                f"{self.path / RESULTS} exists and is not part of a Slidewise report: choose another --out."
            )
        return self

    @property
    def earlier_models(self) -> list[str]:
        """The files of the models that an earlier run saved here."""
        return [name for name in self._earlier_model_files if name.endswith(SUFFIX)]

    @property
    def _earlier_model_files(self) -> list[str]:
        """With the list of patients beside each."""
        published = self.earlier.published if self.earlier else []
        return [name for name in published if name.startswith(f"{MODELS}/") and (self.path / name).exists()]

    def expect_models(
        self, files: Collection[str], observer: Observer, advice: str = "", overwrite: bool = False
    ) -> None:
        """Before any work: refuse to delete a saved model, and warn of each that will be replaced.

        Args:
            files: The model files that this run is going to write.
            observer: Hears the warning.
            advice: What the refusal tells the user to do.
            overwrite: Allow the models that this run does not write again to be deleted.
        """
        self._refuse_foreign(files)
        lost = [name for name in self.earlier_models if name not in files]
        if lost and not overwrite:
            raise SlidewiseError(f"{self.path} holds a saved model that this run would delete: {some(lost)}. {advice}")
        self._may_delete_models = overwrite
        if self.earlier_models:
            text = f"When this run finishes, it replaces what {self.path} holds, including {some(self.earlier_models)}."
            observer.warn(Notice("model-replaced", text))

    def publish_report(self, document: Mapping[str, Any], files: Mapping[str, bytes]) -> Path:
        """Write `files`, of which one is the page, and then `document` as results.json. Returns the page's path."""
        keep = () if self._may_delete_models else self._earlier_model_files
        self.publish(with_results_json(document, files), keep)
        return self.path / PAGE


def with_results_json(document: Mapping[str, Any], files: Mapping[str, bytes]) -> dict[str, bytes]:
    """`files`, and last of all `document` as results.json."""
    whole = {"generator": GENERATOR, "version": version("slidewise"), **document}
    whole["warning_codes"] = [code_of(warning) for warning in document.get("warnings", ())]
    whole["files"] = list(files)
    text = json.dumps(whole, indent=1, allow_nan=False, default=np.generic.item)
    return {**files, RESULTS: text.encode()}


def _read_results(path: Path) -> dict[str, Any] | None:
    with suppress(OSError, ValueError, LookupError, TypeError):
        document = json.loads((path / RESULTS).read_bytes())
        if document["generator"] == GENERATOR:
            return {**document, "files": list(document["files"]), "probes": list(document.get("probes", ()))}
    return None

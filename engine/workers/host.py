"""The Ray actor. It only hosts a `LocalWorker`, so that a cluster runs the same pipeline, isolated in the same way."""

from functools import partial
from pathlib import Path

from slidewise.engine.core.errors import SlideError
from slidewise.engine.core.settings import Precision, Runtime
from slidewise.engine.inputs.fingerprint import fingerprint, mask_fingerprint
from slidewise.engine.inputs.source import Source
from slidewise.engine.pipeline.task import Loaded, Outcome, Task
from slidewise.engine.workers.worker import LocalWorker


class Host:
    def __init__(self, specs: list[str], runtime: Runtime, threads: int) -> None:
        self._worker = LocalWorker(specs, runtime, threads)
        self._tiles: dict[str, tuple[int, int]] = {}

    def load(self) -> Loaded:
        return self._worker.load()

    def start(self, precision: Precision) -> None:
        self._worker.start(precision)

    def embed(self, task: Task) -> Outcome:
        try:
            return self._worker.embed(task, partial(self._advance, task.source.id))
        finally:
            self._tiles.pop(task.source.id, None)

    def progress(self, slide_id: str) -> tuple[int, int]:
        return self._tiles.get(slide_id, (0, 0))

    def sees(self, path: Path) -> bool:
        try:
            return path.exists()
        except OSError:
            return False

    def view(self, source: Source) -> tuple[str, str | None] | None:
        return view_of(source)

    def close(self) -> None:
        self._worker.close()

    def _advance(self, slide_id: str, done: int, total: int) -> None:
        self._tiles[slide_id] = done, total


def view_of(source: Source) -> tuple[str, str | None] | None:
    """The fingerprints of a source and its mask as this machine finds them, if it can read them."""
    try:
        return fingerprint(source), mask_fingerprint(source.mask)
    except SlideError:
        return None

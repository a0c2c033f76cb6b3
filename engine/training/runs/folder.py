"""A training run's folder: what it is a run of, its checkpoint, its snapshots and its logs."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from slidewise.engine.core.atomic import write_atomically
from slidewise.engine.core.checkpoint import Checkpoint
from slidewise.engine.core.errors import SlidewiseError, check_format, reading
from slidewise.engine.core.paths import user_path
from slidewise.engine.core.run_folder import Manifest, RunFolder, difference
from slidewise.engine.training.runs import curves
from slidewise.engine.training.runs.report import LogEntry
from slidewise.engine.training.settings import upgraded_identity

FORMAT_VERSION = 1
ABOUT = "run.json"
SEEN = "seen.json"
CHECKPOINT = "checkpoint.pt"
SNAPSHOTS = "snapshots"
LOG = "log.csv"
CURVES = "curves.png"
OUTPUTS = (ABOUT, SEEN, CHECKPOINT, SNAPSHOTS, LOG, CURVES)
# These two folders only ever gain files with names of their own, so they may be there already.
TENSORBOARD = "tensorboard"
TILES = "tiles"


@dataclass
class TrainingState:
    """What a checkpoint holds. The names are its stored keys."""

    done: int = 0  # steps
    history: list[LogEntry] = field(default_factory=list)
    damaged: list[str] = field(default_factory=list)  # tiles that could not be read
    failed: dict[str, str] = field(default_factory=dict)  # slides that failed during the run, and why
    verdict: dict[str, Any] | None = None  # the fields of a `Verdict`, once the run has ended
    trainer: dict[str, Any] | None = None  # None once the run has ended


class TrainingFolder:
    """Any process may read it. The one that writes it must hold it, with `claimed`."""

    def __init__(self, root: str | Path, checkpoint_s: float = float("inf")) -> None:
        self.root = user_path(root).absolute()
        advice = "Its snapshots still load; delete it to train from the start."
        self.checkpoint = Checkpoint(self.root / CHECKPOINT, checkpoint_s, advice)
        self._folder = RunFolder(self.root, "train", OUTPUTS, self._released_manifest)

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Refuses a folder that another job is writing, or whose files would be overwritten."""
        with self._folder:
            yield

    def snapshot(self, epoch: int) -> Path:
        return self.root / SNAPSHOTS / f"epoch-{epoch:04d}.safetensors"

    def binding_identity(self) -> dict[str, Any] | None:
        """The settings of the run here. One that died before it saved any training, as for want of memory, has none."""
        stored = self._stored_identity()
        with reading(self.root):
            trained = [path for path in (self.root / SNAPSHOTS).glob("epoch-*") if path != self.snapshot(0)]
            return stored if trained or self.checkpoint.path.exists() else None

    def check(self, identity: dict[str, Any], whole: bool = False) -> None:
        """Refuse a folder that holds a run with other values for these settings or, if `whole`, for any setting."""
        stored = self.binding_identity()
        if stored is None:
            return
        compared = stored if whole else {key: stored.get(key) for key in identity}
        differences = difference(compared, identity)
        if differences:
            raise SlidewiseError(
                f"{self.root} holds a run with other settings or data ({differences}). Use the same, or another --out."
            )

    def begin(self, identity: dict[str, Any], facts: dict[str, Any], seen: list[dict[str, Any]]) -> None:
        """Record the run, before its first step or as it resumes."""
        self._folder.check_job(identity, overwrite=True)  # `check` has compared it with run.json
        about = {"format_version": FORMAT_VERSION, "settings": identity, **facts}
        for name, content in ((ABOUT, about), (SEEN, seen)):
            with self._folder.open(name) as file:
                file.write(json.dumps(content, indent=1).encode())

    def trained_on(self) -> set[str]:
        """The slide ids and patch paths of a run that can be resumed. Empty if there is none."""
        with suppress(OSError, ValueError, KeyError, TypeError):
            if self.checkpoint.path.exists():
                sources = json.loads((self.root / SEEN).read_bytes())
                return {name for source in sources for name in source["patches"] or [source["id"]]}
        return set()

    def check_held(self) -> None:
        """Stop if another job has taken the folder, as it may while this one is suspended."""
        self._folder.begin()

    def load(self) -> TrainingState:
        return TrainingState(**(self.checkpoint.load() or {}))

    def save(self, state: TrainingState) -> None:
        """The logs go first: after a run's last checkpoint, nothing would write them again."""
        if state.history:
            write_atomically(self.root / LOG, curves.as_table(state.history))
            write_atomically(self.root / CURVES, curves.as_picture(state.history))
        self.checkpoint.save(vars(state))

    def finish(self) -> None:
        """Mark the run as finished."""
        self._folder.publish({})

    def _stored_identity(self) -> dict[str, Any] | None:
        path = self.root / ABOUT
        with reading(self.root):
            if not path.exists():
                return None
            try:
                about = json.loads(path.read_bytes())
                check_format(self.root, int(about["format_version"]), FORMAT_VERSION)
                return upgraded_identity(dict(about["settings"]))
            except (KeyError, TypeError, ValueError) as error:
                raise SlidewiseError(f"{path} is not a Slidewise run's: choose another --out.") from error

    def _released_manifest(self, _: Path) -> Manifest | None:
        identity = self._stored_identity()
        return None if identity is None else Manifest("train", identity, list(OUTPUTS))

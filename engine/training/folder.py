"""A run's folder: what it is a run of, its checkpoint, its snapshots and its logs."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from slidewise.engine.core.atomic import atomic_file, has_ended, remove, temporary_files, write_atomically
from slidewise.engine.core.errors import SlidewiseError, check_format, reading
from slidewise.engine.core.paths import user_path
from slidewise.engine.store.store import settings_difference
from slidewise.engine.training import curves
from slidewise.engine.training.report import Reading

FORMAT_VERSION = 1
ABOUT, CHECKPOINT, SNAPSHOTS, TENSORBOARD, TILES = "run.json", "checkpoint.pt", "snapshots", "tensorboard", "tiles"
SEEN, LOG, CURVES = "seen.json", "log.csv", "curves.png"


@dataclass
class Checkpoint:
    done: int = 0  # steps
    history: list[Reading] = field(default_factory=list)
    damaged: list[str] = field(default_factory=list)
    trainer: dict[str, Any] | None = None


class RunFolder:
    def __init__(self, root: str | Path) -> None:
        self.root = user_path(root).absolute()

    def snapshot(self, epoch: int) -> Path:
        return self.root / SNAPSHOTS / f"epoch-{epoch:04d}.safetensors"

    def check(self, identity: dict[str, Any]) -> None:
        """Refuse a folder that holds anything but a run with these settings. Those left out are not compared."""
        with reading(self.root):
            if not (self.root / ABOUT).exists():
                ours = (CHECKPOINT, SNAPSHOTS, SEEN, LOG, CURVES)
                if taken := [name for name in ours if (self.root / name).exists()]:
                    raise SlidewiseError(f"{self.root} holds {taken[0]}, and is not a run: choose another --out.")
                return
            try:
                about = json.loads((self.root / ABOUT).read_bytes())
                version, stored = int(about["format_version"]), dict(about["settings"])
            except (KeyError, TypeError, ValueError) as error:
                raise SlidewiseError(f"{self.root / ABOUT} is not a Slidewise run's: choose another --out.") from error
        check_format(self.root, version, FORMAT_VERSION)
        if difference := settings_difference({key: stored.get(key) for key in identity}, identity):
            raise SlidewiseError(
                f"{self.root} holds a run with other settings or data ({difference}). Use the same, or another --out."
            )

    def begin(self, identity: dict[str, Any], facts: dict[str, Any], seen: list[dict[str, Any]]) -> None:
        for name, content in ((ABOUT, {"format_version": FORMAT_VERSION, "settings": identity, **facts}), (SEEN, seen)):
            with atomic_file(self.root / name) as file:
                file.write(json.dumps(content, indent=1).encode())
        for temporary, _, writer in temporary_files(self.root):
            if has_ended(writer):
                remove(temporary)

    def load(self) -> Checkpoint:
        if not (path := self.root / CHECKPOINT).exists():
            return Checkpoint()
        try:
            return Checkpoint(**torch.load(path, map_location="cpu", weights_only=True))
        except Exception as error:  # a damaged archive can raise nearly anything
            raise SlidewiseError(
                f"{path} is damaged or cannot be read. Its snapshots still load; delete it to train from the start."
            ) from error

    def save(self, checkpoint: Checkpoint) -> None:
        """The logs go first: after a run's last checkpoint, nothing would write them again."""
        if checkpoint.history:
            write_atomically(self.root / LOG, curves.as_table(checkpoint.history))
            write_atomically(self.root / CURVES, curves.as_picture(checkpoint.history))
        with atomic_file(self.root / CHECKPOINT) as file:
            try:
                torch.save(vars(checkpoint), file)
            except RuntimeError as error:  # torch's writer hides the system's error behind one of its own
                raise error.__context__ or error from None

"""What a training run returns."""

from dataclasses import dataclass
from pathlib import Path

LogEntry = dict[str, float]  # step, epoch, loss, spread, lr, tiles_per_s, waiting, and the method's own metrics


@dataclass(frozen=True)
class Run:
    """A finished training run.

    Args:
        root: The run's folder.
        snapshots: The encoder after each saved epoch, by epoch, as `--encoder` takes it.
        history: The rows of `log.csv`.
        tiles: How many tiles were trained on.
        failed: The slides that were left out, from the start or during the run, each with the reason.
        damaged: Tiles that could not be read, for which others were substituted.
        collapsed: Why the end of the run looks like collapse, if it does.
    """

    root: Path
    snapshots: dict[int, str]
    history: list[LogEntry]
    tiles: int
    failed: dict[str, str]
    damaged: list[str]
    collapsed: str | None

    @property
    def encoder(self) -> str:
        """The last snapshot."""
        return self.snapshots[max(self.snapshots)]

"""What a training run tells its caller: as it goes, and at its end."""

from dataclasses import dataclass
from pathlib import Path

from slidewise.engine.core.progress import Observer

Reading = dict[str, float]  # step, epoch, loss, spread, lr, tiles_per_s, waiting, and the method's own gauges


class TrainingObserver(Observer):
    """Hears of the search for tissue as an `Observer` does, and then of the steps."""

    def alarm(self, message: str) -> None:
        """The run goes on, but something is wrong."""
        self.note(message)


@dataclass(frozen=True)
class Run:
    root: Path
    snapshots: dict[int, str]  # by epoch, as `--encoder` takes them
    history: list[Reading]
    tiles: int
    failed: dict[str, str]  # the slides that were left out, and why
    damaged: list[str]  # tiles that could not be read, in whose place others were used
    collapsed: str | None  # why the run's end looks like collapse

    @property
    def encoder(self) -> str:
        """The last snapshot."""
        return self.snapshots[max(self.snapshots)]

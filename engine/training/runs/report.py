"""What a training run returns."""

from dataclasses import dataclass
from pathlib import Path

# step, epoch, loss, spread, lr, tiles_per_s, waiting, and the method's own metrics. Where the encoder was measured,
# also rank and rank_before; and with labels knn, knn_before and knn_margin.
LogEntry = dict[str, float]


@dataclass(frozen=True)
class Verdict:
    """Whether a run improved its encoder, judged on the tiles that it trained on.

    Args:
        helped: True if the nearest-neighbour accuracy rose by more than its noise, False if it fell by more, and None
            where the run cannot tell.
        text: The same in a few sentences, with the figures and their limits.
    """

    helped: bool | None
    text: str


NOT_MEASURED = Verdict(None, "The run cannot tell whether it helped, since its features were not measured.")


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
        verdict: Whether training helped: `verdict.helped` is True, False or None, and `verdict.text` says why.
    """

    root: Path
    snapshots: dict[int, str]
    history: list[LogEntry]
    tiles: int
    failed: dict[str, str]
    damaged: list[str]
    collapsed: str | None
    verdict: Verdict = NOT_MEASURED

    @property
    def encoder(self) -> str:
        """The last snapshot."""
        return self.snapshots[max(self.snapshots)]

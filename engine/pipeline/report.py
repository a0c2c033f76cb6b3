"""What a run tells its caller: as it goes, and at its end."""

from collections import defaultdict
from dataclasses import dataclass, field

from slidewise.engine.core.progress import Notice
from slidewise.engine.core.settings import Settings
from slidewise.engine.encoders.agreement import Agreement
from slidewise.engine.store.notices import summarise
from slidewise.engine.store.records import Record
from slidewise.engine.store.store import Store

SHARED_STAGES = ("open", "tissue", "write")  # on a GPU these run beside the stream of batches


@dataclass
class Report:
    """What a call of `embed` or `retile` did."""

    store: Store
    device: str
    records: list[Record] = field(default_factory=list)  # one for each source of this run
    already_done: int = 0
    tiles: int = 0  # embedded by this run
    start_up_s: float = 0  # imports, loading and tuning the encoders, and comparing the inputs with the store
    seconds: float = 0  # from opening the first slide to closing the last file
    stage_seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))  # summed over threads
    agreement: dict[str, Agreement] = field(default_factory=dict)  # of a lower precision with float32, by encoder
    settings: Settings | None = None  # those that `embed` used, with the scale filled in
    run_warnings: list[Notice] = field(default_factory=list)  # those that concern no single slide
    same_tiles: set[str] = field(default_factory=set)  # the slides that `retile` did not have to embed again

    @property
    def warnings(self) -> list[Notice]:
        """The run's own warnings, then those of its slides, in one line for each kind."""
        return [*self.run_warnings, *summarise(self.records)]

    @property
    def failed(self) -> list[Record]:
        """The records of the sources that failed, each with its `reason`."""
        return [record for record in self.records if record.status == "failed"]

    @property
    def tiles_per_s(self) -> float:
        """The tiles embedded in a second, start-up not counted."""
        return self.tiles / self.seconds if self.seconds else 0.0

    @property
    def limit(self) -> str | None:
        """The stage that held the others back. On a GPU, decode and encode are the time spent waiting for each."""
        stages = dict(self.stage_seconds)
        streaming = {stage: s for stage, s in stages.items() if stage not in SHARED_STAGES}
        if self.device == "cuda" and sum(streaming.values()) > self.seconds / 2:
            stages = streaming
        return max(stages, key=stages.__getitem__, default=None)

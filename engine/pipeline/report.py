"""What a run tells its caller: as it goes, and at its end."""

from collections import defaultdict
from dataclasses import dataclass, field

from slidewise.engine.encoders.agreement import Agreement
from slidewise.engine.store.records import Record
from slidewise.engine.store.store import Store

SHARED_STAGES = ("open", "tissue", "write")  # on a GPU these run beside the stream of batches


@dataclass
class Report:
    store: Store
    device: str
    records: list[Record] = field(default_factory=list)  # one for each source of this run
    already_done: int = 0
    tiles: int = 0  # embedded by this run
    start_up_s: float = 0  # imports, loading and tuning the encoders, and comparing the inputs with the store
    seconds: float = 0  # from opening the first slide to closing the last file
    stage_seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))  # summed over threads
    agreement: dict[str, Agreement] = field(default_factory=dict)  # of a lossy precision with float32, by encoder

    @property
    def failed(self) -> list[Record]:
        return [record for record in self.records if record.status == "failed"]

    @property
    def tiles_per_s(self) -> float:
        return self.tiles / self.seconds if self.seconds else 0.0

    @property
    def limit(self) -> str | None:
        """The stage that held the others back. On a GPU, decode and encode are the time spent waiting for each."""
        stages = dict(self.stage_seconds)
        streaming = {stage: s for stage, s in stages.items() if stage not in SHARED_STAGES}
        if self.device == "cuda" and sum(streaming.values()) > self.seconds / 2:
            stages = streaming
        return max(stages, key=stages.__getitem__, default=None)

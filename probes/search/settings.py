"""Every default of the index and the search, stated once for the library and the command line alike."""

from dataclasses import dataclass
from typing import Literal

from slidewise.engine.core.settings import Device, make_plain
from slidewise.engine.core.validation import check_choice, check_range

Exclude = Literal["slide", "patient"]
IndexKind = Literal["auto", "exact", "compressed"]

K = 10  # hits that a query returns, and at which recall is measured
MAX_K = 10_000
RECALL = 0.95
EXACT_VALUES = 1 << 25  # tiles x width up to which `auto` is exact: 128 MiB


@dataclass(frozen=True)
class Indexing:
    """None keeps what the index was last built with, and for a new index is `auto` and RECALL."""

    kind: IndexKind | None = None
    recall: float | None = None
    rebuild: bool = False
    device: Device = "auto"
    seed: int = 0
    measure: bool = False  # the recall, even if little has changed since it last was

    def __post_init__(self) -> None:
        check_choice("kind", self.kind or "auto", IndexKind)
        check_range("recall", self.recall, 0.5, 1)
        check_choice("device", self.device, Device)
        check_range("seed", self.seed, 0, 2**31)
        make_plain(self, recall=float, seed=int)

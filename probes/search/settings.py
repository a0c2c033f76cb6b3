"""Every default of the index and the search, stated once for the library and the command line alike."""

from typing import Literal

from slidewise.engine.core.settings import Device
from slidewise.engine.core.validation import setting, settings_class

Exclude = Literal["slide", "patient"]
IndexKind = Literal["auto", "exact", "compressed"]

K = 10  # hits that a query returns, and at which recall is measured
MAX_K = 10_000
RECALL = 0.95
EXACT_VALUES = 1 << 25  # tiles x width up to which `auto` is exact: 128 MiB


@settings_class
class Indexing:
    """How `build_index` builds an index. A `kind` or `recall` of None keeps what the index was last built with."""

    kind: IndexKind | None = setting(
        None,
        "An exact index misses nothing, and a compressed one is smaller and faster. auto is exact for a small store.",
        default_text="the existing index's, or else auto",
        positional=True,
    )
    recall: float | None = setting(
        None,
        f"The share of a query's {K} nearest tiles that a compressed index must find.",
        low=0.5,
        high=1,
        default_text=f"the existing index's, or else {RECALL}",
    )
    rebuild: bool = setting(False, "Build the index from scratch instead of updating it.")
    measure: bool = setting(False, "Measure the recall again, even if little has changed since it was last measured.")
    device: Device = setting("auto", "Where to build the index. auto takes a GPU if there is one.")
    seed: int = setting(0, "Random seed for the tiles that train and test the index.", low=0, high=2**31)

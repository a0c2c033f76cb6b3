"""Every default of the probes, stated once for the library and the command line alike."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from operator import index
from typing import Any, ClassVar, Literal

from slidewise.engine.core.errors import SlidewiseError
from slidewise.engine.core.settings import Device, SearchName
from slidewise.engine.core.validation import check_choice, check_range

BackendName = Literal["auto", "cuml", "torch"]

FRACTIONS = (0.01, 0.1, 0.3, 0.5, 0.7, 0.9)
EXAMPLES = 3  # good and bad queries shown for each encoder


def _several(values: Any, kind: Callable[[Any], Any]) -> tuple[Any, ...]:
    """Plain numbers, from one number or from a list, a range or an array of them."""
    return tuple(map(kind, values if isinstance(values, Iterable) else [values]))


@dataclass(frozen=True)
class Compute:
    """Where the work is done. Every choice solves the same problem."""

    device: Device = "auto"
    backend: BackendName = "auto"  # of the classifiers and t-SNE
    search: SearchName = "auto"  # of retrieval

    def __post_init__(self) -> None:
        check_choice("device", self.device, Device)
        check_choice("backend", self.backend, BackendName)
        check_choice("search", self.search, SearchName)


@dataclass(frozen=True)
class Linear:
    name: ClassVar[str] = "linear"
    fractions: tuple[float, ...] | None = None  # None: FRACTIONS, and 1.0 where a split is supplied
    draws: int = 5
    c: float = 1.0
    tolerance: float = 1e-6  # on the largest gradient, as scikit-learn's `tol`
    max_iterations: int = 3000

    def __post_init__(self) -> None:
        if self.fractions is not None:
            object.__setattr__(self, "fractions", shares := _several(self.fractions, float))
            if not (shares and all(0 < share <= 1 for share in shares)):
                raise SlidewiseError(f"fractions must be above 0 and at most 1 (10% is 0.1), not {list(shares)}.")
        check_range("draws", self.draws, 1, 1000)
        check_range("c", self.c, 1e-8, 1e8)
        check_range("tolerance", self.tolerance, 1e-8, 1e-2)
        check_range("max_iterations", self.max_iterations, 1)


@dataclass(frozen=True)
class Svm:
    name: ClassVar[str] = "svm"
    folds: int = 10
    c: float = 1.0

    def __post_init__(self) -> None:
        check_range("folds", self.folds, 2, 1000)
        check_range("c", self.c, 1e-8, 1e8)


@dataclass(frozen=True)
class Retrieval:
    name: ClassVar[str] = "retrieval"
    ks: tuple[int, ...] = (1, 3, 5)
    max_queries: int = 50_000  # beyond it, queries are a random sample; the database is always whole

    def __post_init__(self) -> None:
        object.__setattr__(self, "ks", _several(self.ks, index))
        for k in self.ks or [0]:
            check_range("k", k, 1, 1000)
        check_range("max_queries", self.max_queries, 1)


@dataclass(frozen=True)
class Tsne:
    name: ClassVar[str] = "tsne"
    points: int = 2500
    perplexity: float = 50.0
    iterations: int = 750

    def __post_init__(self) -> None:
        check_range("points", self.points, 4, 200_000)
        check_range("perplexity", self.perplexity, 1, 300)
        check_range("iterations", self.iterations, 300, 100_000)


Probe = Linear | Svm | Retrieval | Tsne
ALL_PROBES: tuple[Probe, ...] = (Linear(), Svm(), Retrieval(), Tsne())

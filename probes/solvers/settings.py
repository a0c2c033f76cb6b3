"""The settings of the probes, for Python, a study's file and the command line alike."""

from typing import ClassVar, Literal

from slidewise.engine.core.errors import SlidewiseError
from slidewise.engine.core.settings import SPEED, Device, SearchName
from slidewise.engine.core.validation import setting, settings_class

BackendName = Literal["auto", "cuml", "torch"]

FRACTIONS = (0.01, 0.1, 0.3, 0.5, 0.7, 0.9)
EXAMPLES = 3  # good and bad queries shown for each encoder
MOSAIC_TILES = 15  # that stand for a slide in Yottixel's distance; odd, so that the median is one of the cosines


@settings_class
class Compute:
    """Where the work is done. Every choice solves the same problem."""

    device: Device = setting("auto", "Device to compute on. auto takes a GPU if there is one.", panel=SPEED)
    backend: BackendName = setting("auto", "Library that fits the classifiers and t-SNE.", panel=SPEED)
    search: SearchName = setting("auto", "Library that finds the nearest tiles in retrieval.", panel=SPEED)


@settings_class
class Linear:
    """The linear probe: logistic regression, fitted on growing fractions of the labels."""

    name: ClassVar[str] = "linear"

    fractions: tuple[float, ...] | None = setting(
        None,
        "Fractions of the labels to train on, such as 0.1 for 10%. The default adds 1.0 where a split is supplied.",
        default_text=",".join(map(str, FRACTIONS)),
    )
    draws: int = setting(5, "Number of random training sets drawn for each fraction.", low=1, high=1000)
    c: float = setting(
        1.0, "Inverse strength of the linear probe's L2 penalty (C).", low=1e-8, high=1e8, flags="--linear-c"
    )
    tolerance: float = setting(
        1e-6, "A fit has converged when no gradient exceeds this, like scikit-learn's tol.", low=1e-8, high=1e-2
    )
    max_iterations: int = setting(3000, "Number of iterations after which a fit counts as not converged.", low=1)

    def __post_init__(self) -> None:
        fractions = self.fractions
        if fractions is not None and not (fractions and all(0 < fraction <= 1 for fraction in fractions)):
            raise SlidewiseError(f"fractions must be above 0 and at most 1 (10% is 0.1), not {list(fractions)}.")


@settings_class
class Svm:
    """The SVM probe: a support vector machine with an RBF kernel, cross-validated."""

    name: ClassVar[str] = "svm"

    folds: int = setting(10, "Number of folds in the SVM's cross-validation.", low=2, high=1000)
    c: float = setting(1.0, "Inverse strength of the SVM's penalty (C).", low=1e-8, high=1e8, flags="--svm-c")


@settings_class
class Retrieval:
    """The retrieval probe: whether each tile's nearest tiles, or each slide's nearest slides, share its class."""

    name: ClassVar[str] = "retrieval"

    ks: tuple[int, ...] = setting(
        (1, 3, 5), "Numbers of neighbours at which retrieval is scored.", low=1, high=1000, flags=("-k", "--k")
    )
    max_queries: int = setting(
        50_000, "With more queries than this, a random sample of them is used. Everything is still searched.", low=1
    )
    level: Literal["tile", "slide"] = setting("tile", "Whether tiles search for tiles, or slides for slides.")
    distance: Literal["mean", "yottixel"] = setting(
        "mean", "How slides are compared: by their mean features, or tile by tile as Yottixel does, which is slower."
    )

    def __post_init__(self) -> None:
        if not self.ks:
            raise SlidewiseError("ks must be one or more numbers of nearest tiles.")
        if self.distance != "mean" and self.level != "slide":
            raise SlidewiseError(f"The distance {self.distance} compares slides, so it needs --level slide.")


@settings_class
class Robustness:
    """The robustness probe: whether the class or the site decides which tiles are near each other."""

    name: ClassVar[str] = "robustness"

    neighbours: int = setting(20, "Number of nearest tiles that are counted for each tile.", low=1, high=1000)
    sample: int = setting(
        20_000, "Greatest number of tiles in the sample that is balanced over class and site.", low=40, high=200_000
    )


@settings_class
class Tsne:
    """The t-SNE probe: a two-dimensional map of a sample of the tiles."""

    name: ClassVar[str] = "tsne"

    points: int = setting(2500, "Number of random tiles on the t-SNE map.", low=4, high=200_000)
    perplexity: float = setting(50.0, "Roughly how many neighbours t-SNE keeps near each tile.", low=1, high=300)
    iterations: int = setting(750, "Number of t-SNE's optimisation steps.", low=300, high=100_000)


Probe = Linear | Svm | Retrieval | Robustness | Tsne
ALL_PROBES: tuple[Probe, ...] = (Linear(), Svm(), Retrieval(), Tsne())  # that need no sites
PROBES: dict[str, type[Probe]] = {kind.name: kind for kind in (Linear, Svm, Retrieval, Tsne, Robustness)}

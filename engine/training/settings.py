"""Every default of training, and each method's published recipe. Importing this needs no torch."""

from dataclasses import dataclass, replace
from typing import Any, Literal

from slidewise.engine.core.errors import SlidewiseError
from slidewise.engine.core.identity import stored_settings
from slidewise.engine.core.settings import DecoderName, Device, SearchName, make_plain
from slidewise.engine.core.validation import check_choice, check_range
from slidewise.engine.training.data.recipes import Augment, RecipeName, View, plain, recipe

MethodName = Literal[
    "simclr", "moco-v2", "swav", "barlow-twins", "srcl", "moco-v3", "byol", "simsiam", "moby", "dino"
]  # fmt: skip
Positives = Literal["mined", "spatial"]
Precision = Literal["auto", "float32", "bfloat16", "float16"]

LOCAL_SHARE = 96 / 224  # a local crop's side, of a global one's
Area = tuple[float, float]


@dataclass(frozen=True)
class Published:
    """A method as its authors ran it. Periods are in epochs of a run of `length`, and shrink with a shorter one."""

    optimiser: Literal["lars", "sgd", "adamw"]
    lr: float  # for a batch of 256
    decay: float
    recipe: RecipeName
    length: int = 100
    warm_up: float = 10
    final_lr: float = 0.0  # as a share of the peak
    final_decay: float | None = None
    milestones: tuple[float, ...] = ()  # the rate is not scaled to the batch, and falls tenfold at each
    crops: tuple[Area, Area, int] | None = None  # global crops' area, local crops' area, and their number


PUBLISHED: dict[str, Published] = {
    "simclr": Published("lars", 0.3, 1e-6, "A", 500),
    "moco-v2": Published("sgd", 0.03, 1e-4, "M", 500, warm_up=0, milestones=(120, 160)),
    "swav": Published("lars", 0.3, 1e-6, "A", 500, final_lr=0.001, crops=((0.14, 1), (0.05, 0.14), 6)),
    "barlow-twins": Published("lars", 0.2, 1e-6, "Y", 500, final_lr=0.01),
    "srcl": Published("adamw", 1.5e-4, 0.1, "H", warm_up=40),
    "moco-v3": Published("adamw", 1.5e-4, 0.1, "Y", warm_up=40),
    "byol": Published("lars", 0.2, 1.5e-6, "Y"),
    "simsiam": Published("sgd", 0.05, 1e-4, "M", warm_up=0),
    "moby": Published("adamw", 5e-4, 0.05, "Y", warm_up=5),
    "dino": Published("adamw", 5e-4, 0.04, "Y", final_decay=0.4, crops=((0.4, 1), (0.05, 0.4), 8)),
}
MINING_WARM_UP = 5
STORED_SETTINGS = (
    "method", "epochs", "batch", "size", "lr", "warm_up", "recipe", "stain", "positives", "positives_from",
    "mining_warm_up", "snapshot_every", "seed",
)  # fmt: skip


@dataclass(frozen=True)
class Training:
    """What decides the trained weights. One run's folder holds one `Training`."""

    method: MethodName
    epochs: int = 100
    batch: int = 64  # over all processes
    size: int | None = None  # of a view; None: the encoder's input
    lr: float | None = None  # the peak; None: the published rate, scaled to the batch
    warm_up: float | None = None  # epochs; None: the published period, scaled to the run
    recipe: RecipeName | None = None  # None: the method's own
    stain: float = 0.0
    positives: int = 4  # SRCL's S
    positives_from: Positives = "mined"
    mining_warm_up: float | None = None  # epochs before SRCL's extra positives; None: scaled, as `warm_up` is
    snapshot_every: int = 10
    seed: int = 0

    def __post_init__(self) -> None:
        check_choice("method", self.method, MethodName)
        check_choice("positives_from", self.positives_from, Positives)
        check_range("epochs", self.epochs, 1, 100_000)
        check_range("batch", self.batch, 4, 65_536)
        check_range("size", self.size, 32, 1024)
        check_range("lr", self.lr, 1e-9, 100)
        check_range("warm_up", self.warm_up, 0, self.epochs)
        check_range("mining_warm_up", self.mining_warm_up, 0, self.epochs)
        check_range("stain", self.stain, 0, 1)
        check_range("positives", self.positives, 0, 8 if self.positives_from == "spatial" else 256)
        check_range("snapshot_every", self.snapshot_every, 1)
        check_range("seed", self.seed, 0, 2**31)
        if self.recipe is not None:
            check_choice("recipe", self.recipe, RecipeName)
        own = ("positives", "positives_from", "mining_warm_up")
        if self.method != "srcl" and (given := [key for key in own if getattr(self, key) != getattr(Training, key)]):
            raise SlidewiseError(f"{given[0]} is a setting of srcl, not of {self.method}.")
        make_plain(self, epochs=int, batch=int, size=int, positives=int, snapshot_every=int, seed=int)
        make_plain(self, lr=float, warm_up=float, mining_warm_up=float, stain=float)

    def identity(self) -> dict[str, Any]:
        """These settings as `run.json` stores them."""
        return stored_settings(self, STORED_SETTINGS)

    @property
    def published(self) -> Published:
        return PUBLISHED[self.method]

    @property
    def peak_lr(self) -> float:
        return self.lr or self.published.lr * (1 if self.published.milestones else self.batch / 256)

    @property
    def snapshots(self) -> list[int]:
        """The epochs after which the encoder is saved."""
        return [*range(0, self.epochs, self.snapshot_every), self.epochs]

    def scaled(self, epochs: float, given: float | None = None) -> float:
        """A period of the published run, in this one, unless the user has `given` it."""
        return epochs * min(1, self.epochs / self.published.length) if given is None else given


@dataclass(frozen=True)
class Hardware:
    """How the steps are computed. A run may be resumed with other values."""

    device: Device = "auto"
    precision: Precision = "auto"  # auto: float32 on a CPU; bfloat16 on a GPU that has it, else float16
    decoder: DecoderName = "auto"
    augment: Augment = "auto"
    search: SearchName = "auto"  # of SRCL's bank
    compile: bool = True  # on a GPU
    checkpoint_s: float = 300.0

    def __post_init__(self) -> None:
        check_choice("device", self.device, Device)
        check_choice("precision", self.precision, Precision)
        check_choice("decoder", self.decoder, DecoderName)
        check_choice("augment", self.augment, Augment)
        check_choice("search", self.search, SearchName)
        check_range("checkpoint interval", self.checkpoint_s, 0)


def views_of(method: str, size: int, stain: float = 0.0, recipe_name: RecipeName | None = None) -> list[View]:
    """The two global views, then any local ones, or SRCL's unaugmented query."""
    check_choice("method", method, MethodName)
    published = PUBLISHED[method]
    views = [replace(view, stain=stain) for view in recipe(recipe_name or published.recipe, size)]
    if published.crops:
        whole, part, count = published.crops
        local = replace(views[0], size=max(32, 8 * round(size * LOCAL_SHARE / 8)), area=part, blur_p=0.5)
        return [*(replace(view, area=whole) for view in views), *[local] * count]
    return [*views, plain(size)] if method == "srcl" else views

"""Every default of training, and each method's published recipe. Importing this needs no torch."""

from dataclasses import dataclass, replace
from typing import Any, Literal

from slidewise.engine.core.errors import SlidewiseError
from slidewise.engine.core.identity import stored_settings
from slidewise.engine.core.settings import SPEED, TRAINING, DecoderName, Device, SearchName
from slidewise.engine.core.validation import REQUIRED, check_choice, check_range, setting, settings_class
from slidewise.engine.training.data.recipes import Augment, RecipeName, View, plain, recipe
from slidewise.engine.training.fingerprint import fingerprint_class

MethodName = Literal[
    "simclr", "moco-v2", "swav", "barlow-twins", "srcl", "moco-v3", "byol", "simsiam", "moby", "dino"
]  # fmt: skip
Positives = Literal["mined", "spatial"]
TrainingPrecision = Literal["auto", "float32", "bfloat16", "float16"]

VIEWS = "Views"  # headings in --help
SRCL = "SRCL"
LOCAL_SHARE = 96 / 224  # a local crop's side, of a global one's
Area = tuple[float, float]


@dataclass(frozen=True)
class MethodDefaults:
    """A method as its authors ran it. Periods are in epochs of a run of `length`, and shrink with a shorter one.

    Args:
        optimiser: `lars`, `sgd` or `adamw`.
        lr: The peak learning rate for a batch of 256.
        decay: The weight decay.
        recipe: The augmentations, named as for `--recipe`.
        length: The number of epochs in the published run.
        warm_up: The number of epochs over which the learning rate rises.
        final_lr: The last learning rate, as a share of the peak.
        final_decay: The last weight decay, if it changes.
        milestones: The epochs at which the rate falls tenfold. With them, it is not scaled to the batch.
        crops: For multi-crop views: the global crops' area, the local crops' area, and the number of local crops.
        mines: Whether it takes extra positives as SRCL does, and so has SRCL's settings and third view.
    """

    optimiser: Literal["lars", "sgd", "adamw"]
    lr: float
    decay: float
    recipe: RecipeName
    length: int = 100
    warm_up: float = 10
    final_lr: float = 0.0
    final_decay: float | None = None
    milestones: tuple[float, ...] = ()
    crops: tuple[Area, Area, int] | None = None
    mines: bool = False


PUBLISHED: dict[str, MethodDefaults] = {
    "simclr": MethodDefaults("lars", 0.3, 1e-6, "A", 500),
    "moco-v2": MethodDefaults("sgd", 0.03, 1e-4, "M", 500, warm_up=0, milestones=(120, 160)),
    "swav": MethodDefaults("lars", 0.3, 1e-6, "A", 500, final_lr=0.001, crops=((0.14, 1), (0.05, 0.14), 6)),
    "barlow-twins": MethodDefaults("lars", 0.2, 1e-6, "Y", 500, final_lr=0.01),
    "srcl": MethodDefaults("adamw", 1.5e-4, 0.1, "H", warm_up=40, mines=True),
    "moco-v3": MethodDefaults("adamw", 1.5e-4, 0.1, "Y", warm_up=40),
    "byol": MethodDefaults("lars", 0.2, 1.5e-6, "Y"),
    "simsiam": MethodDefaults("sgd", 0.05, 1e-4, "M", warm_up=0),
    "moby": MethodDefaults("adamw", 5e-4, 0.05, "Y", warm_up=5),
    "dino": MethodDefaults("adamw", 5e-4, 0.04, "Y", final_decay=0.4, crops=((0.4, 1), (0.05, 0.4), 8)),
}
MINING_WARM_UP = 5
STORED_SETTINGS = (
    "method", "epochs", "batch", "size", "lr", "warm_up", "recipe", "stain", "positives", "positives_from",
    "mining_warm_up", "snapshot_every", "seed",
)  # fmt: skip


@settings_class
class Training:
    """What decides the trained weights. One run's folder holds one `Training`."""

    method: MethodName | type = setting(
        REQUIRED, "The self-supervised method: its name or, from Python, a subclass of Method.", positional=True
    )
    epochs: int = setting(100, "Number of passes over the tiles.", low=1, high=100_000, panel=TRAINING)
    batch: int = setting(64, "Number of tiles in a step, over all processes.", low=4, high=65_536, panel=TRAINING)
    size: int | None = setting(
        None, "Side of a view, in pixels.", low=32, high=1024, panel=VIEWS, default_text="the encoder's input size"
    )
    lr: float | None = setting(
        None,
        "Peak learning rate.",
        low=1e-9,
        high=100,
        panel=TRAINING,
        default_text="the method's, scaled to the batch",
    )
    warm_up: float | None = setting(
        None,
        "Number of epochs over which the learning rate rises to its peak.",
        panel=TRAINING,
        default_text="the method's, scaled to the run",
    )
    recipe: RecipeName | None = setting(
        None,
        "Augmentations: SimCLR's (A), MoCo v2's (M), BYOL's (Y), or SRCL's for pathology (H).",
        panel=VIEWS,
        default_text="the method's",
    )
    stain: float = setting(
        0.0, "Strength of stain augmentation: 0.05 is light, and 0.2 is strong.", low=0, high=1, panel=VIEWS
    )
    positives: int = setting(4, "Number of extra positives that SRCL takes for each tile.", low=0, high=256, panel=SRCL)
    positives_from: Positives = setting(
        "mined",
        "Where SRCL's extra positives come from: the most similar tiles in its memory bank, or the adjacent tiles "
        "on the slide.",
        panel=SRCL,
    )
    mining_warm_up: float | None = setting(
        None, "Number of epochs before SRCL starts to use extra positives.", panel=SRCL, default_text="5% of the run"
    )
    snapshot_every: int = setting(10, "Number of epochs between snapshots of the encoder.", low=1, panel=TRAINING)
    seed: int = setting(0, "Seed of every random choice.", low=0, high=2**31, panel=TRAINING)

    def __post_init__(self) -> None:
        if isinstance(self.method, type) and not isinstance(getattr(self.method, "defaults", None), MethodDefaults):
            raise SlidewiseError(f"{self.method_name} must be a subclass of Method, with MethodDefaults as `defaults`.")
        check_range("warm_up", self.warm_up, 0, self.epochs)
        check_range("mining_warm_up", self.mining_warm_up, 0, self.epochs)
        if self.positives_from == "spatial":
            check_range("positives", self.positives, 0, 8)
        for name in ("positives", "positives_from", "mining_warm_up"):
            if not self.published.mines and getattr(self, name) != getattr(Training, name):
                raise SlidewiseError(f"{name} is a setting of srcl, not of {self.method_name}.")

    def views(self, size: int) -> list[View]:
        """The views of each tile. SRCL's unaugmented third view is made only if it is used to mine positives."""
        views = _views(self.published, size, self.stain, self.recipe)
        mines = self.positives > 0 and self.positives_from == "mined"
        return views[:2] if self.published.mines and not mines else views

    def identity(self) -> dict[str, Any]:
        """These settings as `run.json` stores them."""
        stored = stored_settings(self, STORED_SETTINGS)
        if isinstance(self.method, type):
            stored["method"] = f"{self.method_name} {fingerprint_class(self.method)}"
        return stored

    @property
    def method_name(self) -> str:
        """The method's name, or that of its class."""
        return self.method if isinstance(self.method, str) else self.method.__name__

    @property
    def published(self) -> MethodDefaults:
        return PUBLISHED[self.method] if isinstance(self.method, str) else self.method.defaults  # type: ignore[attr-defined]

    @property
    def peak_lr(self) -> float:
        scale = 1 if self.published.milestones else self.batch / 256
        return self.lr or self.published.lr * scale

    @property
    def snapshots(self) -> list[int]:
        """The epochs after which the encoder is saved."""
        return [*range(0, self.epochs, self.snapshot_every), self.epochs]

    def scaled(self, epochs: float, given: float | None = None) -> float:
        """A period of the published run, in this one, unless the user has `given` it."""
        return epochs * min(1, self.epochs / self.published.length) if given is None else given


@settings_class
class Hardware:
    """How the steps of training are computed. A run may be resumed with other values."""

    device: Device = setting(
        "auto", "Device to train on. auto takes a GPU if there is one; for several, use torchrun.", panel=SPEED
    )
    precision: TrainingPrecision = setting(
        "auto",
        "Precision of the networks' arithmetic. auto is float32 on a CPU, and bfloat16 or else float16 on a GPU.",
        panel=SPEED,
    )
    decoder: DecoderName = setting(
        "auto", "Library that decodes the slides. auto takes a GPU's if it gives the right pixels.", panel=SPEED
    )
    augment: Augment = setting(
        "auto", "Library that makes the views. On a GPU, auto takes the faster of DALI and our own.", panel=SPEED
    )
    search: SearchName = setting("auto", "Library that searches SRCL's memory bank.", panel=SPEED)
    compile: bool = setting(True, "Compile the encoder when it runs on a GPU.", panel=SPEED)
    checkpoint_s: float = setting(300.0, "Seconds between checkpoints.", low=0, flags="--checkpoint-every", panel=SPEED)


def views_of(method: str, size: int, stain: float = 0.0, recipe_name: RecipeName | None = None) -> list[View]:
    """The two global views, then any local ones, or SRCL's unaugmented query."""
    check_choice("method", method, MethodName)
    return _views(PUBLISHED[method], size, stain, recipe_name)


def _views(published: MethodDefaults, size: int, stain: float, recipe_name: RecipeName | None) -> list[View]:
    views = [replace(view, stain=stain) for view in recipe(recipe_name or published.recipe, size)]
    if published.crops:
        global_area, local_area, count = published.crops
        local = replace(views[0], size=max(32, 8 * round(size * LOCAL_SHARE / 8)), area=local_area, blur_p=0.5)
        return [*(replace(view, area=global_area) for view in views), *([local] * count)]
    return [*views, plain(size)] if published.mines else views

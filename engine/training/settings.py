"""The settings of a training run. Importing this needs no torch."""

from dataclasses import replace
from typing import Any, Literal

from slidewise.engine.core.errors import SlidewiseError
from slidewise.engine.core.identity import stored_settings
from slidewise.engine.core.settings import SPEED, TRAINING, DecoderName, Device, SearchName
from slidewise.engine.core.validation import REQUIRED, check_choice, check_range, setting, settings_class
from slidewise.engine.training.data.recipes import Augment, RecipeName, View, plain, recipe
from slidewise.engine.training.defaults import ADAPTING, PUBLISHED, MethodDefaults
from slidewise.engine.training.fingerprint import fingerprint_class

MethodName = Literal[
    "simclr", "moco-v2", "swav", "barlow-twins", "srcl", "moco-v3", "byol", "simsiam", "moby", "dino", "dinov2"
]  # fmt: skip
DefaultsName = Literal["auto", "adapting", "published"]
Positives = Literal["mined", "spatial"]
TrainingPrecision = Literal["auto", "float32", "bfloat16", "float16"]

VIEWS = "Views"  # headings in --help
SRCL = "SRCL"
LOCAL_SHARE = 96 / 224  # a local crop's side, of a global one's
MINING_WARM_UP = 5
HIGHEST_ADAPTING_LR = 0.02  # SGD and LARS take rates that would wreck an encoder under AdamW
STORED_SETTINGS = (
    "method", "epochs", "batch", "size", "lr", "warm_up", "recipe", "stain", "positives", "positives_from",
    "mining_warm_up", "snapshot_every", "seed",
)  # fmt: skip
# What a run.json means if it lacks one of these settings, or gives its recipe as a letter.
UNSTATED_SETTINGS = {"defaults": "published", "freeze": None, "layer_decay": None}
RECIPE_LETTERS = {"A": "simclr", "M": "moco", "Y": "byol", "H": "srcl"}


@settings_class
class Training:
    """What decides the trained weights. One run's folder holds one `Training`."""

    method: MethodName | type = setting(
        REQUIRED, "The self-supervised method: its name or, from Python, a subclass of Method.", positional=True
    )
    defaults: DefaultsName = setting(
        "auto",
        "The defaults to train with: ours for adapting a trained encoder, or those that the method's authors "
        "published. auto is published for random weights, and otherwise adapting.",
        panel=TRAINING,
    )
    epochs: int = setting(100, "Number of passes over the tiles.", low=1, high=100_000, panel=TRAINING)
    batch: int = setting(64, "Number of tiles in a step, over all processes.", low=4, high=65_536, panel=TRAINING)
    size: int | None = setting(
        None, "Side of a view, in pixels.", low=32, high=1024, panel=VIEWS, default_text="the encoder's input size"
    )
    lr: float | None = setting(
        None,
        "Peak learning rate. When adapting, it is AdamW's rate for the heads, and the encoder's follows it.",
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
    freeze: int | None = setting(
        None,
        "Number of the encoder's first blocks that stay as they are, together with its stem.",
        low=0,
        panel=TRAINING,
        metavar="BLOCKS",
        default_text="half in a short run that adapts, and otherwise none",
    )
    layer_decay: float | None = setting(
        None,
        "Learning rate of each of the encoder's blocks, as a share of the next one's.",
        low=0.1,
        high=1,
        panel=TRAINING,
        default_text="0.9 when adapting, and otherwise 1",
    )
    recipe: RecipeName | None = setting(
        None,
        "Augmentations: mild ones for pathology, or those that a method's authors used.",
        panel=VIEWS,
        default_text="pathology when adapting, and otherwise the method's",
    )
    stain: float | None = setting(
        None,
        "Strength of stain augmentation: 0.05 is light, and 0.2 is strong.",
        low=0,
        high=1,
        panel=VIEWS,
        default_text="the recipe's",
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
        if self.defaults == "adapting" and not self.can_adapt:
            raise SlidewiseError(f"{self.method_name} has defaults of its own, and none for adapting.")
        if self.defaults == "adapting" and (self.lr or 0) > HIGHEST_ADAPTING_LR:
            raise SlidewiseError(
                f"A run from trained weights adapts them with AdamW, whose lr must be at most {HIGHEST_ADAPTING_LR}, "
                f"not {self.lr:g}. For the method's own optimiser, give --defaults published."
            )
        check_range("warm_up", self.warm_up, 0, self.epochs)
        check_range("mining_warm_up", self.mining_warm_up, 0, self.epochs)
        if self.positives_from == "spatial":
            check_range("positives", self.positives, 0, 8)
        for name in ("positives", "positives_from", "mining_warm_up"):
            if not self.method_defaults.mines and getattr(self, name) != getattr(Training, name):
                raise SlidewiseError(f"{name} is a setting of srcl, not of {self.method_name}.")

    def views(self, size: int) -> list[View]:
        """The views of each tile. SRCL's unaugmented third view is made only if it is used to mine positives."""
        views = _views(self.method_defaults, size, self.stain, self.recipe)
        mines = self.positives > 0 and self.positives_from == "mined"
        return views[:2] if self.method_defaults.mines and not mines else views

    def identity(self) -> dict[str, Any]:
        """These settings as `run.json` stores them."""
        stored = stored_settings(self, (*UNSTATED_SETTINGS, *STORED_SETTINGS))
        stored["stain"] = self.views(32)[0].stain
        if isinstance(self.method, type):
            stored["method"] = f"{self.method_name} {fingerprint_class(self.method)}"
        return stored

    @property
    def method_name(self) -> str:
        """The method's name, or that of its class."""
        return self.method if isinstance(self.method, str) else self.method.__name__

    @property
    def _built_in(self) -> str | None:
        """The method whose defaults this one has. None for a class that states its own."""
        if isinstance(self.method, str):
            return self.method
        own = self.method.defaults  # type: ignore[attr-defined]
        return next((name for name, published in PUBLISHED.items() if published is own), None)

    @property
    def can_adapt(self) -> bool:
        """Whether the method has defaults for adapting."""
        return self._built_in is not None

    @property
    def method_defaults(self) -> MethodDefaults:
        """`train` settles `auto` once it knows the encoder. Until then, these are the published ones."""
        if self._built_in is None:
            return self.method.defaults  # type: ignore[union-attr]
        return (ADAPTING if self.defaults == "adapting" else PUBLISHED)[self._built_in]

    @property
    def peak_lr(self) -> float:
        defaults = self.method_defaults
        scale = 1 if defaults.milestones else self.batch / 256
        return self.lr or defaults.lr * (scale**0.5 if defaults.adapting else scale)

    @property
    def snapshots(self) -> list[int]:
        """The epochs after which the encoder is saved."""
        return [*range(0, self.epochs, self.snapshot_every), self.epochs]

    def scaled(self, epochs: float, given: float | None = None) -> float:
        """A period of the published run, in this one, unless the user has `given` it."""
        return epochs * min(1, self.epochs / self.method_defaults.length) if given is None else given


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
    gradient_checkpointing: bool = setting(
        False,
        "Compute the encoder's activations a second time instead of keeping them. A step takes far less memory, and "
        "up to a third more arithmetic.",
        panel=SPEED,
    )
    checkpoint_s: float = setting(300.0, "Seconds between checkpoints.", low=0, flags="--checkpoint-every", panel=SPEED)


def upgraded_identity(stored: dict[str, Any]) -> dict[str, Any]:
    """The settings in any release's `run.json`, as `Training.identity` spells them."""
    return UNSTATED_SETTINGS | stored | {"recipe": RECIPE_LETTERS.get(stored["recipe"], stored["recipe"])}


def views_of(method: str, size: int, stain: float | None = None, recipe_name: RecipeName | None = None) -> list[View]:
    """The two global views, then any local ones, or SRCL's unaugmented query."""
    check_choice("method", method, MethodName)
    return _views(PUBLISHED[method], size, stain, recipe_name)


def _views(defaults: MethodDefaults, size: int, stain: float | None, recipe_name: RecipeName | None) -> list[View]:
    views = list(recipe(recipe_name or defaults.recipe, size))
    if stain is not None:
        views = [replace(view, stain=stain) for view in views]
    if defaults.crops:
        global_area, local_area, count = defaults.crops
        local = replace(views[0], size=max(32, 8 * round(size * LOCAL_SHARE / 8)), area=local_area, blur_p=0.5)
        return [*(replace(view, area=global_area) for view in views), *([local] * count)]
    return [*views, plain(size)] if defaults.mines else views

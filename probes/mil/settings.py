"""The settings of `mil`, for Python, a study's file and the command line alike."""

import re
from dataclasses import fields, replace
from typing import Any, Literal, get_args

from slidewise.engine.core.errors import SlidewiseError
from slidewise.engine.core.settings import LABELS, SPLIT, TRAINING
from slidewise.engine.core.validation import is_given, setting, settings_class
from slidewise.probes.cohort.targets import Target, TargetKind

ModelName = Literal["clam-sb", "clam-mb", "abmil", "dsmil", "transmil", "mil-rnn", "c2c", "kernel-att", "mean"]
BagKind = Literal["slide", "patient"]

OWN = "py:"  # begins the name of a user's own network
OWN_FORM = re.compile(r"py:.+:[^\W\d]\w*")
HEATMAPS = 6  # in the report, for each encoder
MAX_HEATMAPS = 100


@settings_class
class Mil:
    """Multiple-instance learning (MIL): which model is trained, how, and on which folds."""

    model: tuple[str | type, ...] | str | type = setting(
        "clam-sb",
        f"MIL model to train: {', '.join(get_args(ModelName))}, or py:MODULE:CLASS for a network of your own. "
        "Repeat it to compare several on the same folds.",
        metavar="NAME",
    )
    target: TargetKind = setting(
        None,
        "What is learnt: a class or a measured value from the label column, or survival from a time and an event.",
        panel=LABELS,
        fallback="class",
        default_text="class, or survival if its columns are named",
    )
    time_column: str | None = setting(
        None,
        "For survival, the column with the time until the event or the last follow-up.",
        panel=LABELS,
        metavar="NAME",
        default_text="time",
    )
    event_column: str | None = setting(
        None,
        "For survival, the column that says whether the event was seen (1) or the time is censored (0).",
        panel=LABELS,
        metavar="NAME",
        default_text="event",
    )
    sensitivity: float | None = setting(
        None,
        "With two classes, call a bag positive from the probability that gives this sensitivity in validation.",
        low=0.01,
        high=1,
        default_text="the likelier class is called",
    )
    bag: BagKind = setting("slide", "What gets one prediction: a slide, or all slides of a patient.", panel=LABELS)
    folds: int = setting(
        5, "Number of cross-validation folds. A patient's slides stay in one fold.", low=2, high=50, panel=SPLIT
    )
    held_out: float = setting(
        0.1,
        "Share of each fold's training bags that is held out for validation, which decides when to stop.",
        low=0.01,
        high=0.5,
        panel=SPLIT,
    )
    epochs: int = setting(200, "Greatest number of epochs.", low=1, high=100_000, panel=TRAINING)
    min_epochs: int = setting(
        50, "Number of epochs before training may stop early.", low=0, high=100_000, panel=TRAINING
    )
    patience: int = setting(
        20, "Stop after this many epochs without a lower validation loss.", low=1, high=100_000, panel=TRAINING
    )
    lr: float | None = setting(
        None, "Learning rate.", low=1e-8, high=1, panel=TRAINING, default_text="the model's published one"
    )
    weight_decay: float = setting(1e-5, "Weight decay of the optimiser.", low=0, high=1, panel=TRAINING)
    subtyping: bool | None = setting(
        None,
        "Use CLAM's subtyping loss, which assumes that a slide holds tissue of one class only.",
        panel=TRAINING,
        default_text="with three classes or more",
    )
    standardise: bool = setting(
        True, "Standardise each feature with the mean and SD of the fold's training bags.", panel=TRAINING
    )
    seed: int = setting(0, "Seed of every random choice.", low=0, high=2**31)

    def __post_init__(self) -> None:
        models = tuple(dict.fromkeys(self.models))
        for model in models:
            if isinstance(model, str) and model not in get_args(ModelName) and not OWN_FORM.fullmatch(model):
                known = ", ".join(get_args(ModelName))
                raise SlidewiseError(f"model must be one of {known} or py:MODULE:CLASS, not {model!r}.")
        if not models or len({model_name(model).casefold() for model in models}) < len(models):
            raise SlidewiseError("model must name at least one model, and no two classes of the same name.")
        object.__setattr__(self, "model", models[0] if len(models) == 1 else models)

        if self.time_column or self.event_column:
            if is_given(self, "target") and self.target != "survival":
                raise SlidewiseError(f"time_column and event_column are for survival, and the target is {self.target}.")
            object.__setattr__(self, "target", "survival")
        if self.target != "class" and (self.subtyping or self.sensitivity):
            raise SlidewiseError(f"subtyping and sensitivity are for classes, and the target is {self.target}.")

    @property
    def models(self) -> tuple[str | type, ...]:
        """`model` as a tuple, even where it is one."""
        return self.model if isinstance(self.model, tuple) else (self.model,)

    @property
    def table_target(self) -> Target:
        """What is read from the label tables."""
        return Target(self.target, self.time_column, self.event_column)

    def for_each_model(self) -> dict[str, "Mil"]:
        """These settings with one model each, by that model's name."""
        return {model_name(model): replace(self, model=model) for model in self.models}

    def as_stored(self) -> dict[str, Any]:
        """As plain values, in which a user's class is `py:MODULE:CLASS`."""
        names = [
            model if isinstance(model, str) else f"{OWN}{model.__module__}:{model.__name__}" for model in self.models
        ]
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return values | {"model": names[0] if len(names) == 1 else names}


def model_name(model: str | type) -> str:
    """What the results call a model: its own name, or the name of a user's class."""
    return model.rpartition(":")[2] if isinstance(model, str) else model.__name__

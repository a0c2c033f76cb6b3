"""Weakly supervised slide classification: `classify_slides`.

In reading order: `cohort` (bags and labels), `folds`, `training` (fed by `bags`), `evaluation`, `report`.
A model is one file on `network` and `layers`, and a row in `models`.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from slidewise.probes.mil.settings import Mil

if TYPE_CHECKING:
    from slidewise.probes.mil.evaluation import classify_slides

__all__ = ["Mil", "classify_slides"]


def __getattr__(name: str) -> Any:
    if name == "classify_slides":
        return import_module(f"{__name__}.evaluation").classify_slides
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

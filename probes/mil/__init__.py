"""Weakly supervised learning of a class, a value or survival: `classify_slides`.

In reading order: `labelled` (bags, labels and folds), `objectives`, `training` (with `bags` and `checkpoints`),
`fitting`, `evaluation`, `report`. A model is one file on `network` and `layers`, and a row in `models`.
"""

from typing import TYPE_CHECKING

from slidewise.engine.core.lazy import lazy_names
from slidewise.probes.mil.settings import Mil

if TYPE_CHECKING:
    from slidewise.probes.mil.evaluation import classify_slides

__all__ = ["Mil", "classify_slides"]
__getattr__ = lazy_names(__name__, {"classify_slides": "evaluation"})

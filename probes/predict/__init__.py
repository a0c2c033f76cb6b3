"""Apply a saved model to new slides or images: `predict`.

`run` drives one of two predictors. A linear probe or a MIL model reads features: see `features` and `tiles`. A
fine-tuned model reads pixels: see `pixels` and `slides`. Both write through `outputs`, into the folder of `folder`.
With `labels`, `validation` scores the predictions, and `report` writes the scores down.
"""

from typing import TYPE_CHECKING

from slidewise.engine.core.lazy import lazy_names
from slidewise.probes.predict.settings import Reading, Scoring

if TYPE_CHECKING:
    from slidewise.probes.predict.run import Predictions, predict

__all__ = ["Predictions", "Reading", "Scoring", "predict"]
__getattr__ = lazy_names(__name__, {"Predictions": "run", "predict": "run"})

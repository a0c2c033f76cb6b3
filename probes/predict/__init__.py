"""Apply a saved model to new slides or images: `predict`.

`run` chooses by the model's task. A model of features goes through `features` (embed, or check a store), `tiles`
(score) and `outputs` (write, with `overlays` and `geojson`). A model of pixels goes to `probes.dense`.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from slidewise.probes.predict.settings import Reading

if TYPE_CHECKING:
    from slidewise.probes.predict.run import predict

__all__ = ["Reading", "predict"]


def __getattr__(name: str) -> Any:
    if name == "predict":
        return import_module(f"{__name__}.run").predict
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

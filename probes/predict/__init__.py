"""Apply a saved model to new slides or images: `predict`.

`run` chooses by the model's task. A model of features goes through `features` (embed, or check a store), `tiles`
(score) and `outputs` (write, with `overlays` and `geojson`). A model of pixels goes to `probes.dense`.
"""

from typing import TYPE_CHECKING

from slidewise.engine.core.lazy import lazy_names
from slidewise.probes.predict.settings import Reading

if TYPE_CHECKING:
    from slidewise.probes.predict.run import predict

__all__ = ["Reading", "predict"]
__getattr__ = lazy_names(__name__, {"predict": "run"})

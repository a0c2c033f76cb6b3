"""The self-supervised methods: one file each. The names here are the parts for writing your own."""

from slidewise.engine.training.branches import Branch, mlp
from slidewise.engine.training.defaults import MethodDefaults
from slidewise.engine.training.methods.barlow_twins import BarlowTwins
from slidewise.engine.training.methods.base import Method, MomentumMethod
from slidewise.engine.training.methods.byol import Byol
from slidewise.engine.training.methods.dino import Dino
from slidewise.engine.training.methods.dinov2 import DinoV2
from slidewise.engine.training.methods.moby import Moby
from slidewise.engine.training.methods.moco_v2 import MocoV2
from slidewise.engine.training.methods.moco_v3 import MocoV3
from slidewise.engine.training.methods.simclr import SimClr
from slidewise.engine.training.methods.simsiam import SimSiam
from slidewise.engine.training.methods.srcl import Srcl
from slidewise.engine.training.methods.swav import Swav
from slidewise.engine.training.settings import Training

__all__ = ["Branch", "Method", "MethodDefaults", "MomentumMethod", "mlp"]

METHODS: dict[str, type[Method]] = {
    "simclr": SimClr,
    "moco-v2": MocoV2,
    "swav": Swav,
    "barlow-twins": BarlowTwins,
    "srcl": Srcl,
    "moco-v3": MocoV3,
    "byol": Byol,
    "simsiam": SimSiam,
    "moby": Moby,
    "dino": Dino,
    "dinov2": DinoV2,
}


def method_class(training: Training) -> type[Method]:
    """The class of a run's method, whether it was given by name or as itself."""
    return METHODS[training.method] if isinstance(training.method, str) else training.method

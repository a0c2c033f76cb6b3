"""The self-supervised methods: one file each."""

from slidewise.engine.training.methods.barlow_twins import BarlowTwins
from slidewise.engine.training.methods.base import Method
from slidewise.engine.training.methods.byol import Byol
from slidewise.engine.training.methods.dino import Dino
from slidewise.engine.training.methods.moby import Moby
from slidewise.engine.training.methods.moco_v2 import MocoV2
from slidewise.engine.training.methods.moco_v3 import MocoV3
from slidewise.engine.training.methods.simclr import SimClr
from slidewise.engine.training.methods.simsiam import SimSiam
from slidewise.engine.training.methods.srcl import Srcl
from slidewise.engine.training.methods.swav import Swav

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
}

"""Each method's two sets of defaults: its authors', and ours for adapting an encoder that has been trained already.

Importing this needs no torch.
"""

from dataclasses import dataclass, replace
from typing import Literal

from slidewise.engine.training.data.recipes import RecipeName

Area = tuple[float, float]


@dataclass(frozen=True)
class Adapting:
    """What is done differently for a trained encoder. docs/adapting.md has the ablation behind these values.

    Args:
        temperature: The temperature of a contrastive loss.
        hidden: The greatest width of a head's layers.
        head_warm_up: The share of the run in which the heads train alone.
        frozen: The share of the encoder's blocks that a short run leaves as they are.
        layer_decay: Each block's learning rate, as a share of the next one's.
        target_span: The share of the run over which a target network averages the online one, at most.
        queue: The greatest length of a queue of negatives, as a share of the tiles.
    """

    temperature: float = 0.3
    hidden: int = 1024
    head_warm_up: float = 0.05
    frozen: float = 0.5
    layer_decay: float = 0.9
    target_span: float = 0.03
    queue: float = 0.25


@dataclass(frozen=True)
class MethodDefaults:
    """How a method is run. Periods are in epochs of a run of `length`, and shrink with a shorter one.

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
        adapting: How it treats an encoder that has been trained already. None trains all of it from the first step.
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
    adapting: Adapting | None = None


PUBLISHED: dict[str, MethodDefaults] = {
    "simclr": MethodDefaults("lars", 0.3, 1e-6, "simclr", 500),
    "moco-v2": MethodDefaults("sgd", 0.03, 1e-4, "moco", 500, warm_up=0, milestones=(120, 160)),
    "swav": MethodDefaults("lars", 0.3, 1e-6, "simclr", 500, final_lr=0.001, crops=((0.14, 1), (0.05, 0.14), 6)),
    "barlow-twins": MethodDefaults("lars", 0.2, 1e-6, "byol", 500, final_lr=0.01),
    "srcl": MethodDefaults("adamw", 1.5e-4, 0.1, "srcl", warm_up=40, mines=True),
    "moco-v3": MethodDefaults("adamw", 1.5e-4, 0.1, "byol", warm_up=40),
    "byol": MethodDefaults("lars", 0.2, 1.5e-6, "byol"),
    "simsiam": MethodDefaults("sgd", 0.05, 1e-4, "moco", warm_up=0),
    "moby": MethodDefaults("adamw", 5e-4, 0.05, "byol", warm_up=5),
    "dino": MethodDefaults("adamw", 5e-4, 0.04, "byol", final_decay=0.4, crops=((0.4, 1), (0.05, 0.4), 8)),
    "dinov2": MethodDefaults("adamw", 1e-3, 0.04, "byol", final_decay=0.4, crops=((0.32, 1), (0.05, 0.32), 8)),
}

_ADAPT = MethodDefaults("adamw", 4e-3, 0.05, "pathology", warm_up=5, adapting=Adapting())
ADAPTING: dict[str, MethodDefaults] = {
    "simclr": _ADAPT,
    "moco-v2": _ADAPT,
    "swav": _ADAPT,
    "barlow-twins": _ADAPT,
    "srcl": replace(_ADAPT, mines=True),
    "moco-v3": _ADAPT,
    "byol": _ADAPT,
    "simsiam": _ADAPT,
    "moby": _ADAPT,
    "dino": _ADAPT,
    "dinov2": _ADAPT,
}

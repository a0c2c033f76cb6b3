"""What a method is to the loop: a module that turns a batch into a loss."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from slidewise.engine.core.errors import SlidewiseError
from slidewise.engine.core.settings import SearchName
from slidewise.engine.encoders.load import Encoder
from slidewise.engine.training.branches import Branch, ema_update, target_of
from slidewise.engine.training.data.feed import ViewBatch
from slidewise.engine.training.defaults import Adapting, MethodDefaults
from slidewise.engine.training.optimisers import cosine
from slidewise.engine.training.settings import Training

SHORT_RUN = 5000  # steps, at most


@dataclass(frozen=True)
class Schedule:
    """The run that a method is built for, counted in steps."""

    training: Training
    tiles: int
    search: SearchName = "auto"

    @property
    def epoch_steps(self) -> int:
        return self.tiles // self.training.batch

    @property
    def steps(self) -> int:
        return self.training.epochs * self.epoch_steps

    def step_at(self, epoch: float, given: float | None = None) -> float:
        """The step of this run that matches an epoch of the published run, unless the user has `given` the epoch."""
        return self.training.scaled(epoch, given) * self.epoch_steps

    @property
    def adapting(self) -> Adapting | None:
        """How the run treats a trained encoder, unless it follows the published defaults."""
        return self.training.method_defaults.adapting

    def frozen_blocks(self, blocks: int) -> int:
        """How many of an encoder's `blocks` the run leaves as they are."""
        if self.training.freeze is not None:
            return self.training.freeze
        return int(self.adapting.frozen * blocks) if self.adapting and self.steps <= SHORT_RUN else 0

    def temperature(self, published: float) -> float:
        """The temperature of a contrastive loss in this run."""
        return self.adapting.temperature if self.adapting else published

    def hidden(self, published: int) -> int:
        """The width of a head's layers in this run."""
        return min(published, self.adapting.hidden) if self.adapting else published

    def queue(self, published: int) -> int:
        """The length of a queue of negatives in this run."""
        return min(published, int(self.adapting.queue * self.tiles)) if self.adapting else published

    def momentum(self, published: tuple[float, float], step: int) -> float:
        """A target network's momentum. In a short run, the published one would leave it where it began."""
        start, end = published
        if self.adapting:
            return min(start, 1 - 1 / max(1, self.adapting.target_span * self.steps))
        return cosine(start, end, step / self.steps)


class Method(nn.Module):
    """A self-supervised method. For your own, write `build` and `forward`, and pass the class to `Training`.

    All that lasts from step to step must be in its `state_dict`, so that a run resumes exactly.

    Args:
        backbone: The encoder to train.
        width: The length of its features.
        schedule: The run's settings, and its length in steps.
    """

    defaults = MethodDefaults("adamw", lr=5e-4, decay=0.05, recipe="byol")  # its optimiser, schedule and views
    online: Branch
    drop_path: float | None = None  # in a transformer's last block; None: the architecture's own
    sync_batch_norm = True  # batch norm's statistics, among GPUs

    def __init__(self, backbone: nn.Module, width: int, schedule: Schedule) -> None:
        super().__init__()
        self.schedule = schedule
        self.metrics: dict[str, Tensor] = {}  # of the latest step, for the log
        self.build(backbone, width)
        online = getattr(self, "online", None)
        if not isinstance(online, Branch) or online.backbone is not backbone:
            raise SlidewiseError(f"{type(self).__name__}.build must set self.online = Branch(backbone, projector).")

    def build(self, backbone: nn.Module, width: int) -> None:
        """Make the branches and heads around a backbone whose features have `width` values."""
        raise NotImplementedError

    def forward(self, batch: ViewBatch, step: int) -> Tensor:
        """The loss, from `batch.views`: a (B, 3, S, S) tensor for each view of the tiles."""
        raise NotImplementedError

    @staticmethod
    def check_encoder(encoder: Encoder) -> None:
        """Raise a `SlidewiseError` if the method cannot train this encoder."""

    @staticmethod
    def chance(schedule: Schedule) -> float | None:
        """The loss at which it sticks when its outputs are uniform, for a method that can."""
        return None

    def before_update(self, step: int) -> None:
        """The gradients are there, and may be changed."""

    def after_update(self, step: int) -> None:
        """The optimiser has stepped."""

    def constant_lr_parameters(self) -> Iterable[nn.Parameter]:
        """Those whose rate is not scheduled."""
        return ()

    @property
    def encoder(self) -> nn.Module:
        """The network that snapshots hold."""
        return self.online.backbone


class MomentumMethod(Method):
    """Has a target branch that follows the online one."""

    momentum: tuple[float, float]  # at the start and at the end

    def __init__(self, backbone: nn.Module, width: int, schedule: Schedule) -> None:
        super().__init__(backbone, width, schedule)
        self.target = target_of(self.online)

    def after_update(self, step: int) -> None:
        ema_update(self.target, self.online, self.schedule.momentum(self.momentum, step))

    def query(self, images: Tensor) -> Tensor:
        return F.normalize(self.online.predict(self.online(images)))

    @torch.no_grad()
    def key(self, images: Tensor) -> Tensor:
        return F.normalize(self.target(images))

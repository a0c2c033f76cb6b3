"""One step of training: a method, its optimiser and its precision, on one device or on each of several."""

import copy
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from slidewise.engine.core.errors import SlidewiseError
from slidewise.engine.encoders.load import Encoder
from slidewise.engine.training import blocks, ranks
from slidewise.engine.training.branches import Branch
from slidewise.engine.training.data.feed import ViewBatch
from slidewise.engine.training.fast import accelerate
from slidewise.engine.training.methods import method_class
from slidewise.engine.training.methods.base import Method, Schedule
from slidewise.engine.training.optimisers import apply_schedule, make_optimiser
from slidewise.engine.training.recomputation import checkpoint_blocks, statistics_kept
from slidewise.engine.training.settings import Hardware, TrainingPrecision
from slidewise.engine.training.shared_norm import share_batch_norms


def choose_dtype(precision: TrainingPrecision, device: torch.device) -> torch.dtype:
    """The type that the networks compute in."""
    if device.type == "cpu" and precision == "float16":
        raise SlidewiseError("--precision float16 needs a GPU.")
    if precision != "auto":
        return getattr(torch, precision)
    if device.type == "cpu":
        return torch.float32
    return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16


def build_method(encoder: Encoder, schedule: Schedule) -> Method:
    """On the CPU, with the same heads in every process."""
    torch.default_generator.manual_seed(schedule.training.seed)
    backbone = copy.deepcopy(encoder.module).requires_grad_(True)
    blocks.freeze_blocks(backbone, schedule.frozen_blocks(len(blocks.split_into_blocks(backbone)) - 1))
    method = method_class(schedule.training)(backbone, encoder.width, schedule).train()
    for name in blocks.frozen_layers(backbone):
        for branch in branches_of(method):
            branch.backbone.get_submodule(name).eval()  # or batch norm's statistics would still change
    return method


def branches_of(method: Method) -> list[Branch]:
    """The online branch, and the target if there is one."""
    return [module for module in method.children() if isinstance(module, Branch)]


def encoder_rates(method: Method) -> dict[nn.Parameter, float]:
    """The rate of each of the encoder's parameters as a share of the heads'. Empty if they are all treated alike."""
    encoder = method.online.backbone
    adapting = method.schedule.adapting
    layer_decay = method.schedule.training.layer_decay or (adapting.layer_decay if adapting else 1.0)
    if not adapting and layer_decay == 1:
        return {}
    share = blocks.adapting_share(encoder) if adapting else 1.0
    return {weight: share * rate for weight, rate in blocks.relative_rates(encoder, layer_decay).items()}


def describe_defaults(method: Method) -> str:
    """A sentence on what the run does to the encoder."""
    count = len(blocks.split_into_blocks(method.online.backbone)) - 1
    frozen = method.schedule.frozen_blocks(count)
    defaults = "the defaults for adapting" if method.schedule.adapting else "the method's own defaults"
    trained = f"the last {count - frozen} of the encoder's {count} blocks" if frozen else "the whole encoder"
    return f"It takes {defaults}, and trains {trained}."


class Trainer:
    """Holds a method with its optimiser, and takes steps."""

    def __init__(self, method: Method, device: torch.device, hardware: Hardware = Hardware()) -> None:
        self.method = method
        self.schedule = method.schedule
        self.device = device
        self.dtype = choose_dtype(hardware.precision, device)
        on_gpu = device.type == "cuda"
        several = ranks.world() > 1
        if several and method.sync_batch_norm:
            share_batch_norms(method)
        accelerate(method.to(device))
        self.recomputes = hardware.gradient_checkpointing
        if self.recomputes:
            checkpoint_blocks(method.online.backbone)
        if on_gpu:
            torch.backends.cudnn.benchmark = True  # a run has a few shapes, and keeps them
        if on_gpu and hardware.compile:
            torch.compiler.reset()  # past eight variants of a network, as in a study, torch would stop compiling it
        for branch in branches_of(method):
            branch.dtype = self.dtype
            if on_gpu and hardware.compile:
                branch.compile_backbone()
        self.model: nn.Module = DistributedDataParallel(method, broadcast_buffers=False) if several else method
        constant_lr = method.constant_lr_parameters()
        self.optimiser = make_optimiser(method, self.schedule.training, constant_lr, encoder_rates(method))
        self.scaler = torch.amp.GradScaler(device.type, enabled=self.dtype == torch.float16)
        self.lr = 0.0

    def step(self, batch: ViewBatch, step: int) -> dict[str, Tensor]:
        """The loss and the other metrics, still on the device: nothing here waits for it."""
        # Dropped paths and shuffles depend on the step alone, so a checkpoint needs no generator's state.
        seed = hash((self.schedule.training.seed, step, ranks.rank()))
        torch.default_generator.manual_seed(seed)  # torch.manual_seed would seed the caller's other GPUs too
        if self.device.type == "cuda":
            torch.cuda.manual_seed(seed)
        self.lr = apply_schedule(self.optimiser, self.schedule.training, step, self.schedule.epoch_steps)
        self.optimiser.zero_grad()
        loss = self.model(batch, step)
        with statistics_kept(self.method.online.backbone) if self.recomputes else nullcontext():
            self.scaler.scale(loss).backward()
        self.scaler.unscale_(self.optimiser)
        self.method.before_update(step)
        self.scaler.step(self.optimiser)
        self.scaler.update()
        self.method.after_update(step)
        return {"loss": loss.detach(), "spread": self.method.online.spread, **self.method.metrics}

    def is_finite(self) -> bool:
        """Whether no weight or buffer holds an infinity or a NaN."""
        values = [tensor for tensor in self.method.state_dict().values() if tensor.is_floating_point()]
        return bool(torch.stack(torch._foreach_norm(values)).isfinite().all())

    def state_dict(self) -> dict[str, Any]:
        parts = {"method": self.method, "optimiser": self.optimiser, "scaler": self.scaler}
        return {name: part.state_dict() for name, part in parts.items()}  # type: ignore[attr-defined]

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.method.load_state_dict(state["method"])
        self.optimiser.load_state_dict(state["optimiser"])
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])

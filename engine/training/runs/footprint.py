"""The memory that one step of training takes, found by running the real method on tensors that hold no data."""

import copy
import weakref
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from slidewise.engine.encoders.load import Encoder
from slidewise.engine.training import ranks
from slidewise.engine.training.data.feed import ViewBatch
from slidewise.engine.training.methods.base import Method, Schedule
from slidewise.engine.training.recomputation import checkpoint_blocks
from slidewise.engine.training.runs.trainer import branches_of, build_method
from slidewise.kernels import onednn

OPTIMISER_COPIES = {"adamw": 2, "lars": 1, "sgd": 1}  # of each weight that is trained


class Footprint(NamedTuple):
    """In bytes, in one process."""

    lasting: int  # weights, queues and the optimiser's state
    passing: int  # the most that views, activations and gradients take at once


class LiveBytes(TorchDispatchMode):
    """Counts the bytes of the tensors that are made within it, for as long as each lives."""

    def __init__(self) -> None:
        super().__init__()
        self.now = 0
        self.peak = 0
        self._seen: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        for storage in (leaf.untyped_storage() for leaf in tree_leaves(result) if isinstance(leaf, Tensor)):
            if storage not in self._seen:
                self._seen.add(storage)
                self.now += storage.nbytes()
                weakref.finalize(storage, self._free, storage.nbytes())
        self.peak = max(self.peak, self.now)
        return result

    def _free(self, size: int) -> None:
        self.now -= size


def step_footprint(
    start: Encoder, schedule: Schedule, dtype: torch.dtype, recomputes: bool = False
) -> Footprint | None:
    """Of the run's last step, when every part of its method is in use. `schedule` has one process's batch.

    `recomputes` is gradient checkpointing. The result is None for a method or a network whose steps depend on
    the values in its tensors.
    """
    onednn.is_usable()  # its trial needs real values
    with ranks.alone(), torch.random.fork_rng([]), torch.enable_grad():
        try:
            with torch.device("meta"):
                method = build_method(replace(start, module=_on_meta(start.module)), replace(schedule, search="torch"))
            if recomputes:
                checkpoint_blocks(method.online.backbone)
            with FakeTensorMode(allow_non_fake_inputs=True), LiveBytes() as live:
                method.to_empty(device="cpu")
                weights = live.now
                for branch in branches_of(method):
                    branch.dtype = dtype
                batch = _empty_batch(method, start.size, dtype)
                method(batch, schedule.steps - 1).backward()
        except Exception:  # a user's code may fail in any way without values. If it fails with them, the run says so
            return None
    trained = sum(weight.nbytes for weight in method.parameters() if weight.grad is not None)
    copies = OPTIMISER_COPIES[schedule.training.method_defaults.optimiser]
    return Footprint(weights + copies * trained, live.peak - weights)


def _on_meta(module: nn.Module) -> nn.Module:
    """A copy that takes no memory."""
    copies: dict[int, Any] = {}
    for tensor in chain(module.parameters(), module.buffers()):
        empty = torch.empty_like(tensor, device="meta")
        copies[id(tensor)] = nn.Parameter(empty, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else empty
    return copy.deepcopy(module, copies)


def _empty_batch(method: Method, size: int, dtype: torch.dtype) -> ViewBatch:
    training = method.schedule.training
    count = training.batch
    views = [torch.empty(count, 3, view.size, view.size, dtype=dtype) for view in training.views(size)]
    batch = ViewBatch(torch.arange(count), views)
    if training.positives_from != "spatial":
        return batch
    neighbours = torch.empty(count, training.positives, 3, size, size, dtype=dtype)
    return replace(batch, neighbours=neighbours, has_neighbour=torch.ones(count, training.positives, dtype=torch.bool))

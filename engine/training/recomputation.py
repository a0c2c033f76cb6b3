"""Gradient checkpointing: keep only each block's input, and compute the rest again in the backward pass."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from timm.layers import use_reentrant_ckpt
from torch import nn

from slidewise.engine.core.errors import SlidewiseError


def checkpoint_blocks(encoder: nn.Module, enable: bool = True) -> None:
    """Set timm's gradient checkpointing, in place. It repeats each block's random draws, such as dropped paths."""
    if use_reentrant_ckpt():  # under which a block gets no gradient if the one before it is frozen
        raise SlidewiseError("--gradient-checkpointing does not work with TIMM_REENTRANT_CKPT. Unset that variable.")
    networks: list[Any] = [module for module in encoder.modules() if hasattr(module, "set_grad_checkpointing")]
    try:
        networks[0].set_grad_checkpointing(enable)
    except (AssertionError, IndexError) as error:
        raise SlidewiseError(
            "--gradient-checkpointing needs a network for which timm offers it, such as a ResNet, Swin or ViT."
        ) from error


def check_checkpointing(encoder: nn.Module) -> None:
    """Refuse an encoder that `checkpoint_blocks` would refuse."""
    checkpoint_blocks(encoder)
    checkpoint_blocks(encoder, False)


@contextmanager
def statistics_kept(encoder: nn.Module) -> Iterator[None]:
    """Around a backward pass: undo what batch norm adds to its running statistics when a block runs a second time."""
    norms = [module for module in encoder.modules() if getattr(module, "track_running_stats", False)]
    statistics = [buffer for norm in norms for buffer in norm.buffers(recurse=False)]
    before = [buffer.clone() for buffer in statistics]
    yield
    if statistics:
        torch._foreach_copy_(statistics, before)

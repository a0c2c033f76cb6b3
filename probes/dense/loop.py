"""The training loop of all three tasks."""

import math
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from typing import Any

import numpy as np
import torch

from slidewise.engine.core.allocator import recycled_memory
from slidewise.engine.core.errors import SlidewiseError
from slidewise.engine.core.settings import usable_cores
from slidewise.engine.pipeline.batches import ahead
from slidewise.engine.training.fast import accelerate
from slidewise.engine.training.optimisers import warm_cosine
from slidewise.probes.dense.checkpoint import Checkpoint, Progress, Validation
from slidewise.probes.dense.crops import tinted
from slidewise.probes.dense.model import Model
from slidewise.probes.dense.settings import Tuning
from slidewise.probes.dense.task import Task
from slidewise.probes.report.summary import title

WARM_UP, MAX_GRADIENT = 0.05, 5.0
SAVE_EVERY_S, NOTE_EVERY_S = 120, 30
MAX_READERS = 8


def train(model: Model, task: Task, settings: Tuning, checkpoint: Checkpoint, note: Callable[[str], None]) -> Progress:
    """Leaves the model with the weights and threshold that did best on the val images.

    All that is random in a step follows from the seed and the step's number, so a resumed run goes on exactly.
    """
    device = model.mean.device
    accelerate(model)
    optimiser = _optimiser(model, settings)
    progress = checkpoint.resume(model, optimiser)
    if first := progress.step:
        note(f"Resuming after step {first:,}.")
    validations = {math.ceil(settings.steps * (n + 1) / settings.validations) for n in range(settings.validations)}

    def draw(step: int) -> tuple[int, np.ndarray, list[Any]]:
        rng = np.random.default_rng([settings.seed, step])
        pixels, targets = zip(*(task.draw(rng) for _ in range(settings.batch)), strict=True)
        return int(rng.integers(2**62)), np.stack(pixels), list(targets)

    readers = min(MAX_READERS, usable_cores()) if device.type == "cuda" else 1
    losses = torch.tensor(progress.loss, device=device)
    began = saved = noted = time.monotonic()
    with ThreadPoolExecutor(readers) as pool, recycled_memory():
        for batch in ahead((pool.submit(draw, step) for step in range(first, settings.steps)), readers):
            seed, pixels, targets = batch.result()
            torch.manual_seed(seed)
            for group in optimiser.param_groups:
                group["lr"] = group["peak"] * warm_cosine(progress.step, settings.steps, WARM_UP * settings.steps)
            loss = task.loss(model.train(), tinted(model.images(pixels)), targets)
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_GRADIENT)
            optimiser.step()
            optimiser.zero_grad()
            losses += loss.detach()
            progress.step += 1

            now, due = time.monotonic(), progress.step in validations
            if not due and now - noted < NOTE_EVERY_S:
                continue
            noted, progress.loss = now, _finite(losses.item(), progress.step)
            mean = progress.loss / (progress.step - (progress.history[-1].step if progress.history else 0))
            line = f"Step {progress.step:,}/{settings.steps:,}: loss {mean:.3f}"
            if due:
                line += f", val {title(task.metric)} {_validate(model, task, progress, mean):.3f}"
                progress.loss = losses.zero_().item()
            if (due and progress.step < settings.steps) or now - saved > SAVE_EVERY_S:
                checkpoint.write(model, optimiser, progress)
                saved = now
            left = (now - began) / (progress.step - first) * (settings.steps - progress.step)
            note(f"{line}, {timedelta(seconds=round(left))} left")
    model.load_state_dict(progress.best)
    model.eval().threshold = progress.chosen.threshold
    return progress


def _optimiser(model: Model, settings: Tuning) -> torch.optim.Optimizer:
    groups: dict[tuple[float, float], list[torch.nn.Parameter]] = {}
    for weight in model.requires_grad_().parameters():
        peak = settings.encoder_lr if weight in model.pretrained else settings.lr
        groups.setdefault((peak, settings.weight_decay * (weight.ndim > 1)), []).append(weight)
    return torch.optim.AdamW(
        [{"params": weights, "peak": peak, "weight_decay": decay} for (peak, decay), weights in groups.items()],
        fused=True,
    )


def _finite(loss: float, step: int) -> float:
    if not math.isfinite(loss):
        raise SlidewiseError(f"Training diverged by step {step:,}: the loss is {loss}. Lower --lr and --encoder-lr.")
    return loss


def _validate(model: Model, task: Task, progress: Progress, loss: float) -> float:
    score = task.judge(model.eval(), task.found.subset("val"), tune=True).scores[task.metric, None].mean
    progress.history.append(Validation(progress.step, loss, score, model.threshold))
    if progress.chosen.step == progress.step:
        progress.best = {name: tensor.to("cpu", copy=True) for name, tensor in model.state_dict().items()}
    return score

"""The training loop of all three tasks."""

import math
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch

from slidewise.engine.core.allocator import recycled_memory
from slidewise.engine.core.checkpoint import deferred_signals
from slidewise.engine.core.errors import SlidewiseError, StoppedError
from slidewise.engine.core.progress import Observer
from slidewise.engine.core.settings import usable_cores
from slidewise.engine.pipeline.batches import ahead
from slidewise.engine.training.fast import accelerate
from slidewise.engine.training.optimisers import warm_cosine
from slidewise.probes.dense.checkpoint import TuningCheckpoint, TuningProgress, Validation
from slidewise.probes.dense.crops import colour_jitter
from slidewise.probes.dense.model import TaskModel
from slidewise.probes.dense.settings import Tuning
from slidewise.probes.dense.task import TuningTask
from slidewise.probes.report.summary import title

WARM_UP = 0.05  # of the steps
MAX_GRADIENT = 5.0
READ_LOSS_EVERY_S = 30  # reading it waits for a GPU
MAX_READERS = 8


def train(
    model: TaskModel, task: TuningTask, settings: Tuning, checkpoint: TuningCheckpoint, observer: Observer
) -> TuningProgress:
    """Train the model, and leave it with the weights and the threshold that did best on the validation images.

    All that is random in a step follows from the seed and the step's number, so a resumed run goes on exactly.
    """
    accelerate(model)
    optimiser = _optimiser(model, settings)
    progress = checkpoint.resume(model, optimiser)
    if progress.step:
        observer.note(f"Resuming after step {progress.step:,}.")
    validations = {math.ceil(settings.steps * (n + 1) / settings.validations) for n in range(settings.validations)}

    def draw_batch(step: int) -> tuple[int, np.ndarray, list[Any]]:
        rng = np.random.default_rng([settings.seed, step])
        pixels, targets = zip(*(task.draw(rng) for _ in range(settings.batch)), strict=True)
        return int(rng.integers(2**62)), np.stack(pixels), list(targets)

    readers = min(MAX_READERS, usable_cores()) if model.device.type == "cuda" else 1
    loss_sum = torch.tensor(progress.loss, device=model.device)
    latest: dict[str, float] | None = None
    read_at = time.monotonic()
    with ThreadPoolExecutor(readers) as pool, recycled_memory(), deferred_signals() as signals:
        for batch in ahead((pool.submit(draw_batch, step) for step in range(progress.step, settings.steps)), readers):
            seed, pixels, targets = batch.result()
            torch.manual_seed(seed)
            for group in optimiser.param_groups:
                group["lr"] = group["peak"] * warm_cosine(progress.step, settings.steps, WARM_UP * settings.steps)
            loss = task.loss(model.train(), colour_jitter(model.images(pixels)), targets)
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_GRADIENT)
            optimiser.step()
            optimiser.zero_grad()
            loss_sum += loss.detach()
            progress.step += 1

            stopping = bool(signals)
            validating = progress.step in validations
            saving = stopping or checkpoint.is_due or (validating and progress.step < settings.steps)
            if validating or saving or time.monotonic() - read_at >= READ_LOSS_EVERY_S:
                read_at = time.monotonic()
                progress.loss = _finite(loss_sum.item(), progress.step)
                last_validated = progress.history[-1].step if progress.history else 0
                latest = {"loss": progress.loss / (progress.step - last_validated)}
            if validating and latest:
                _validate(model, task, progress, latest["loss"])
                loss_sum.zero_()
                progress.loss = 0.0
            if saving:
                checkpoint.write(model, optimiser, progress)
            if validating:
                observer.note(_describe(progress.history[-1], settings.steps, task.metric))
            observer.stepped(progress.step, settings.steps, latest)
            if stopping:
                raise StoppedError("Training was stopped. The same call goes on from its checkpoint.")
    model.load_state_dict(progress.best)
    model.eval()
    model.threshold = progress.chosen.threshold
    return progress


def _optimiser(model: TaskModel, settings: Tuning) -> torch.optim.Optimizer:
    """AdamW, with the encoder at its own learning rate, and with no decay of biases and normalisation weights."""
    groups: dict[tuple[float, float], list[torch.nn.Parameter]] = {}
    for weight in model.requires_grad_().parameters():
        peak = settings.encoder_lr if weight in model.pretrained else settings.lr
        decay = settings.weight_decay if weight.ndim > 1 else 0.0
        groups.setdefault((peak, decay), []).append(weight)
    return torch.optim.AdamW(
        [{"params": weights, "peak": peak, "weight_decay": decay} for (peak, decay), weights in groups.items()],
        fused=True,
    )


def _finite(loss: float, step: int) -> float:
    if not math.isfinite(loss):
        raise SlidewiseError(f"Training diverged by step {step:,}: the loss is {loss}. Lower --lr and --encoder-lr.")
    return loss


def _validate(model: TaskModel, task: TuningTask, progress: TuningProgress, loss: float) -> None:
    assessment = task.assess(model.eval(), task.found.subset("val"), tune_threshold=True)
    score = assessment.scores[task.metric, None].mean
    progress.history.append(Validation(progress.step, loss, score, model.threshold))
    if progress.chosen.step == progress.step:
        progress.best = {name: tensor.to("cpu", copy=True) for name, tensor in model.state_dict().items()}


def _describe(validation: Validation, steps: int, metric: str) -> str:
    return f"Step {validation.step:,}/{steps:,}: loss {validation.loss:.3f}, val {title(metric)} {validation.score:.3f}"

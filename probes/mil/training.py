"""Train every fold's network, one bag a step. On a CPU the folds take turns on the cores, an epoch at a time."""

import math
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from slidewise.engine.core.checkpoint import Checkpoint, deferred_signals
from slidewise.engine.core.errors import SlidewiseError, StoppedError
from slidewise.engine.core.settings import usable_cores
from slidewise.probes.cohort.dataset import MEMORY_SHARE, memory_bytes
from slidewise.probes.cohort.folds import Fold
from slidewise.probes.mil.bags import Bag, BagLoader
from slidewise.probes.mil.models import build, network_class
from slidewise.probes.mil.network import BLOCK_ROWS
from slidewise.probes.mil.objectives import Label
from slidewise.probes.mil.optimisers import LookaheadRAdam
from slidewise.probes.mil.settings import Mil, model_name

SHARED_BYTES = 2e9  # folds run side by side only as far as their largest bags fit in this
VARIANCE_FLOOR = 0.01  # of the mean variance: a feature that barely varies in training must not be blown up
POLL_S = 0.2  # how soon a signal is noticed


class FoldTrainer:
    """Trains one fold's network. It is never told which bags the fold tests.

    Args:
        loader: Reads every bag of the cohort.
        truths: Every bag's class, value, or time and event.
        train: The numbers of the bags to learn from.
        val: The numbers of the bags that decide when to stop.
        settings: The run's settings, with this fold's own seed.
    """

    def __init__(
        self, loader: BagLoader, truths: np.ndarray, train: np.ndarray, val: np.ndarray, settings: Mil
    ) -> None:
        self.loader = loader
        self.truths = truths
        self.train = train
        self.val = val
        self.settings = settings
        width = loader.bags[0].shape[1]
        self.network = build(width, int(truths.max()) + 1, settings).to(loader.device)
        self.labels = self.network.objective.fit(truths, train)
        self.optimiser = self._make_optimiser()
        self.history: list[tuple[float, float]] = []  # each epoch's training loss and validation loss
        self.best_epoch = 0  # counted from 1
        self._best_weights: dict[str, Tensor] = {}
        self._rng = np.random.default_rng(settings.seed)
        self._remaining: list[int] = []  # the bags that are left of an epoch that was stopped
        self._loss_sum = torch.zeros((), device=loader.device)  # of the current epoch

    @property
    def finished(self) -> bool:
        """Whether the last epoch has run, or early stopping applies."""
        epoch = len(self.history)
        out_of_patience = epoch - self.best_epoch >= self.settings.patience
        return epoch >= self.settings.epochs or (out_of_patience and epoch >= self.settings.min_epochs)

    @property
    def best_loss(self) -> float:
        """The lowest validation loss so far."""
        return self.history[self.best_epoch - 1][1] if self.best_epoch else math.inf

    def run_epoch(self, stop: threading.Event) -> None:
        """Run an epoch, or the rest of one that `stop` cut short. The last epoch restores the best weights.

        Nothing here waits for a GPU before the epoch's end.
        """
        order = self._remaining or self.network.objective.epoch(self.truths, self.train, self._rng)
        self.network.train()
        for position, bag in enumerate(self.loader(order)):
            if stop.is_set():
                self._remaining = order[position:]
                return
            self._loss_sum += self._step(bag, self.labels[order[position]])
        del bag  # it would stay mapped during validation
        self._remaining = []
        self._end_epoch()

    def predict(self, bags: np.ndarray) -> np.ndarray:
        """For the bags with these numbers: (bags, classes) log-probabilities, or (bags, 1) values or risks."""
        return self.network.objective.answers(self._logits(bags)).cpu().numpy()

    def state_dict(self) -> dict[str, Any]:
        """All that decides the rest of the training. A finished fold needs only its weights and its history."""
        state = {"network": self.network.state_dict(), "history": self.history, "best_epoch": self.best_epoch}
        if self.finished:
            return state
        return state | {
            "optimiser": self.optimiser.state_dict(),
            "best_weights": self._best_weights,
            "sampler_rng": self._rng.bit_generator.state,
            "dropout_rng": self.network.seeds.getstate(),
            "remaining": self._remaining,
            "loss_sum": self._loss_sum,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from what `state_dict` gave."""
        self.network.load_state_dict(state["network"])
        self.history = state["history"]
        self.best_epoch = state["best_epoch"]
        if self.finished:
            return
        self.optimiser.load_state_dict(state["optimiser"])
        self._best_weights = state["best_weights"]
        self._rng.bit_generator.state = state["sampler_rng"]
        self.network.seeds.setstate(state["dropout_rng"])
        self._remaining = state["remaining"]
        self._loss_sum.copy_(state["loss_sum"])

    def _make_optimiser(self) -> torch.optim.Optimizer:
        lr = self.settings.lr or self.network.learning_rate
        if self.network.lookahead_radam:
            return LookaheadRAdam(self.network.parameters(), lr, self.settings.weight_decay)
        return torch.optim.Adam(self.network.parameters(), lr, weight_decay=self.settings.weight_decay, fused=True)

    @torch.no_grad()
    def _logits(self, bags: np.ndarray) -> Tensor:
        self.network.eval()
        return torch.stack([self.network(bag).logits for bag in self.loader(bags.tolist())])

    def _step(self, bag: Tensor, label: Label) -> Tensor:
        loss = self.network(bag, label).loss
        loss.backward()
        self.optimiser.step()
        self.optimiser.zero_grad()
        return loss.detach()

    def _end_epoch(self) -> None:
        train_loss = float(self._loss_sum) / len(self.train)
        self._loss_sum.zero_()
        scored = zip(self._logits(self.val).double().cpu(), self.val, strict=True)
        objective = self.network.objective
        val_loss = float(np.mean([objective.validation_loss(logits, self.labels[bag]) for logits, bag in scored]))
        if not math.isfinite(train_loss + val_loss):
            raise SlidewiseError("Training diverged: its loss is not a number. Try a lower --lr.")
        self.history.append((train_loss, val_loss))
        if val_loss < self.best_loss:
            self.best_epoch = len(self.history)
            self._best_weights = {name: tensor.clone() for name, tensor in self.network.state_dict().items()}
        if self.finished:
            self.network.load_state_dict(self._best_weights)


def check_memory(bags: Sequence[Bag], device: torch.device, settings: Mil) -> float:
    """The bytes that a step on the largest bag takes. Refuses a bag that the device cannot hold."""
    largest = max(bags, key=lambda bag: bag.shape[0])
    tiles, width = largest.shape
    needed = tiles * (4 * width + network_class(settings).training_bytes)
    limit = MEMORY_SHARE * memory_bytes(device)
    if needed > limit:
        raise SlidewiseError(
            f"{largest.name} has {tiles:,} tiles, for which {model_name(settings.models[0])} needs "
            f"{needed / 1e9:,.1f} GB, and the limit on this device is {limit / 1e9:,.1f} GB."
        )
    return needed


def moments(loader: BagLoader, trains: Sequence[np.ndarray]) -> tuple[Tensor, Tensor]:
    """The (folds, D) mean and 1 / SD of each fold's training bags, in which every bag counts equally.

    It reads every bag once, and refuses one that holds NaN or infinity.
    """
    numbers = range(len(loader.bags))
    in_training = np.stack([np.isin(numbers, train) for train in trains], 1)  # (bags, folds)
    sums = torch.zeros(len(trains), 2, loader.bags[0].shape[1], dtype=torch.float64)
    for number, bag in enumerate(loader(numbers)):
        bag_moments = _mean_and_mean_square(bag)
        if not bag_moments.isfinite().all():
            raise SlidewiseError(f"The features of {loader.bags[number].name} hold NaN, infinite or huge values.")
        sums[in_training[number]] += bag_moments
    counts = torch.tensor(in_training.sum(0))
    mean, mean_square = (sums / counts[:, None, None]).unbind(1)
    variance = (mean_square - mean**2).clamp(min=0)
    floor = VARIANCE_FLOOR * variance.mean(1, keepdim=True)
    return mean, (variance + floor).rsqrt().nan_to_num(posinf=1)


def _mean_and_mean_square(bag: Tensor) -> Tensor:
    """(2, D) float64, on the CPU."""
    sums = torch.zeros(2, bag.shape[1], dtype=torch.float64, device=bag.device)
    for block in bag.split(BLOCK_ROWS[bag.device.type]):
        block = block - bag[0]  # near the mean, so that float32 is enough
        sums += torch.stack([block.sum(0), block.square_().sum(0)])
    shift, square = sums / len(bag)
    first = bag[0].double()
    return torch.stack([first + shift, square + first * (first + 2 * shift)]).cpu()


def train_folds(
    loader: BagLoader,
    truths: np.ndarray,
    folds: Sequence[Fold],
    settings: Mil,
    on_epoch: Callable[[int, FoldTrainer], None],
    checkpoints: Sequence[Checkpoint] = (),
) -> list[FoldTrainer]:
    """Train a network for each fold, until all have finished.

    Args:
        loader: Reads every bag of the cohort.
        truths: Every bag's class, value, or time and event.
        folds: Which bags each network learns from, and which decide when it stops.
        settings: The run's settings, with one model.
        on_epoch: Called on this thread after each epoch, with the fold's number and its trainer.
        checkpoints: One for each fold, or none. A fold goes on from its checkpoint exactly as if it had not stopped.
    """
    folds_in_memory = int(SHARED_BYTES // check_memory(loader.bags, loader.device, settings))
    trainers = _make_trainers(loader, truths, folds, settings)
    for trainer, checkpoint in zip(trainers, checkpoints, strict=False):
        state = checkpoint.load()
        if state:
            trainer.load_state_dict(state)

    threads = torch.get_num_threads()
    cores = min(threads, usable_cores())
    at_once = 1 if loader.device.type == "cuda" else max(1, min(cores, len(folds), folds_in_memory))
    stop = threading.Event()
    pool = ThreadPoolExecutor(at_once, initializer=_prepare_thread, initargs=(cores // at_once,))
    try:
        with deferred_signals() as signals:
            running = {
                pool.submit(trainer.run_epoch, stop): number
                for number, trainer in enumerate(trainers)
                if not trainer.finished
            }
            while running:
                for ended in wait(running, POLL_S, FIRST_COMPLETED).done:
                    ended.result()
                    number = running.pop(ended)
                    trainer = trainers[number]
                    if checkpoints and (stop.is_set() or trainer.finished or checkpoints[number].is_due):
                        checkpoints[number].save(trainer.state_dict())
                    if not stop.is_set():
                        on_epoch(number, trainer)
                        if not trainer.finished:
                            running[pool.submit(trainer.run_epoch, stop)] = number
                if signals:
                    stop.set()
            if stop.is_set():
                raise StoppedError("Training was stopped. The same call goes on from its checkpoints.")
    finally:
        stop.set()
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(threads)
    return trainers


def _make_trainers(loader: BagLoader, truths: np.ndarray, folds: Sequence[Fold], settings: Mil) -> list[FoldTrainer]:
    seeds = np.random.default_rng(settings.seed).integers(2**31, size=len(folds)).tolist()
    centres, scales = moments(loader, [fold.train for fold in folds])
    trainers = []
    for fold, seed, centre, scale in zip(folds, seeds, centres, scales, strict=True):
        trainer = FoldTrainer(loader, truths, fold.train, fold.val, replace(settings, seed=seed))
        if settings.standardise:
            trainer.network.centre.copy_(centre)
            trainer.network.scale.copy_(scale)
        trainers.append(trainer)
    return trainers


def _prepare_thread(threads: int) -> None:
    torch.set_num_threads(threads)
    # The gradients of tiles without attention are denormal numbers, which are slow on Intel's processors.
    torch.set_flush_denormal(True)

"""Train every fold's network, one bag a step. On a CPU the folds take turns on the cores, an epoch at a time."""

import math
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from slidewise.engine.core.errors import SlidewiseError
from slidewise.engine.core.settings import usable_cores
from slidewise.probes.cohort.dataset import MEMORY_SHARE, memory_bytes
from slidewise.probes.cohort.folds import Fold
from slidewise.probes.mil.bags import Feed
from slidewise.probes.mil.models import MODELS, build
from slidewise.probes.mil.network import BLOCK_ROWS
from slidewise.probes.mil.optimisers import LookaheadRAdam
from slidewise.probes.mil.settings import Mil

SHARED_BYTES = 2e9  # folds run side by side only as far as their largest bags fit in this
VARIANCE_FLOOR = 0.01  # of the mean variance: a feature that barely varies in training must not be blown up


class Trainer:
    """One fold. Its test bags are not known here until the training has ended."""

    def __init__(self, feed: Feed, labels: np.ndarray, train: np.ndarray, val: np.ndarray, settings: Mil) -> None:
        self.feed, self.labels, self.train, self.val, self.settings = feed, labels, train, val, settings
        self.network = network = build(feed.bags[0].shape[1], int(labels.max()) + 1, settings).to(feed.device)
        rate, decay = settings.lr or network.learning_rate, settings.weight_decay
        self.optimiser = (
            LookaheadRAdam(network.parameters(), rate, decay)
            if network.lookahead_radam
            else torch.optim.Adam(network.parameters(), rate, weight_decay=decay, fused=True)
        )
        self.history: list[tuple[float, float]] = []  # each epoch's training loss and validation loss
        self.best_epoch = 0  # from 1
        self._best: dict[str, Tensor] = {}
        self._rng = np.random.default_rng(settings.seed)
        weights = 1 / np.bincount(labels[train])[labels[train]]
        self._balanced = weights / weights.sum()

    @property
    def finished(self) -> bool:
        epoch, settings = len(self.history), self.settings
        waited = epoch - self.best_epoch >= settings.patience
        return epoch >= settings.epochs or (waited and epoch >= settings.min_epochs)

    def run_epoch(self, stop: threading.Event) -> None:
        """Nothing here waits for a GPU before the epoch's end. The last epoch restores the best weights."""
        order = self._rng.choice(self.train, len(self.train), p=self._balanced)
        total = torch.zeros((), device=self.feed.device)
        self.network.train()
        for bag, label in zip(self.feed(order.tolist()), self.labels[order].tolist(), strict=True):
            if stop.is_set():
                return
            total += self._step(bag, label)
        del bag  # it would stay mapped during validation
        val_loss = -float(self.predict(self.val)[np.arange(len(self.val)), self.labels[self.val]].mean())
        if not math.isfinite(val_loss + float(total)):
            raise SlidewiseError("Training diverged: its loss is not a number. Try a lower --lr.")
        self.history.append((float(total) / len(order), val_loss))
        if not self.best_epoch or val_loss < self.history[self.best_epoch - 1][1]:
            self.best_epoch = len(self.history)
            self._best = {name: tensor.clone() for name, tensor in self.network.state_dict().items()}
        if self.finished:
            self.network.load_state_dict(self._best)

    def _step(self, bag: Tensor, label: int) -> Tensor:
        loss = self.network(bag, label).loss
        loss.backward()
        self.optimiser.step()
        self.optimiser.zero_grad()
        return loss.detach()

    @torch.no_grad()
    def predict(self, bags: np.ndarray) -> np.ndarray:
        """(bags, classes) log-probabilities."""
        self.network.eval()
        logits = torch.stack([self.network(bag).logits for bag in self.feed(bags.tolist())])
        return logits.double().log_softmax(1).cpu().numpy()


def check_memory(feed: Feed, settings: Mil) -> float:
    """The bytes that a step on the largest bag takes."""
    largest = max(feed.bags, key=lambda bag: bag.shape[0])
    needed = largest.shape[0] * (4 * largest.shape[1] + MODELS[settings.model].training_bytes)
    if needed > (limit := MEMORY_SHARE * memory_bytes(feed.device)):
        raise SlidewiseError(
            f"{largest.name} has {largest.shape[0]:,} tiles, for which {settings.model} needs {needed / 1e9:,.1f} GB, "
            f"and the limit on this device is {limit / 1e9:,.1f} GB."
        )
    return needed


def moments(feed: Feed, trains: Sequence[np.ndarray]) -> tuple[Tensor, Tensor]:
    """The (folds, D) mean and 1 / SD of each fold's training bags, which weigh alike. It checks every bag."""
    sums = torch.zeros(len(trains), 2, feed.bags[0].shape[1], dtype=torch.float64)
    members = np.stack([np.isin(np.arange(len(feed.bags)), train) for train in trains], 1)
    for number, bag in enumerate(feed(range(len(feed.bags)))):
        own, first = torch.zeros_like(sums[0], device=bag.device), bag[0].double()
        for block in bag.split(BLOCK_ROWS[bag.device.type]):
            block = block - bag[0]  # near the mean, so that float32 is enough
            own += torch.stack([block.sum(0), block.square_().sum(0)])
        shift, square = own / len(bag)
        if not (own := torch.stack([first + shift, square + first * (first + 2 * shift)]).cpu()).isfinite().all():
            raise SlidewiseError(f"The features of {feed.bags[number].name} hold NaN, infinite or huge values.")
        sums[members[number]] += own
    mean, square = (sums / torch.tensor(members.sum(0))[:, None, None]).unbind(1)
    variance = (square - mean**2).clamp(min=0)
    return mean, (variance + VARIANCE_FLOOR * variance.mean(1, keepdim=True)).rsqrt().nan_to_num(posinf=1)


def train_folds(
    feed: Feed, labels: np.ndarray, folds: Sequence[Fold], settings: Mil, on_epoch: Callable[[int, Trainer], None]
) -> list[Trainer]:
    """`on_epoch` is called on this thread, with the fold's number."""
    room = int(SHARED_BYTES // check_memory(feed, settings))
    seeds = np.random.default_rng(settings.seed).integers(2**31, size=len(folds)).tolist()
    trainers = [
        Trainer(feed, labels, fold.train, fold.val, replace(settings, seed=seed))
        for fold, seed in zip(folds, seeds, strict=True)
    ]
    for trainer, centre, scale in zip(trainers, *moments(feed, [fold.train for fold in folds]), strict=True):
        if settings.standardise:
            trainer.network.centre.copy_(centre)
            trainer.network.scale.copy_(scale)

    threads, stop = torch.get_num_threads(), threading.Event()
    cores = min(threads, usable_cores())
    streams = 1 if feed.device.type == "cuda" else max(1, min(cores, len(folds), room))
    pool = ThreadPoolExecutor(streams, initializer=_prepare_thread, initargs=(cores // streams,))
    try:
        running = {pool.submit(trainer.run_epoch, stop): number for number, trainer in enumerate(trainers)}
        while running:
            for ended in wait(running, return_when=FIRST_COMPLETED).done:
                ended.result()
                on_epoch(number := running.pop(ended), trainers[number])
                if not trainers[number].finished:
                    running[pool.submit(trainers[number].run_epoch, stop)] = number
    finally:
        stop.set()
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(threads)
    return trainers


def _prepare_thread(threads: int) -> None:
    torch.set_num_threads(threads)
    torch.set_flush_denormal(True)  # the gradients of tiles without attention are such, and slow on Intel's processors

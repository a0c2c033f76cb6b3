"""The peer of `slidewise mil`: CLAM-SB in plain torch, one bag at a time, each read from its file for every step."""

import copy
from collections.abc import Sequence
from pathlib import Path

import h5py
import numpy as np
import torch
from sklearn.metrics import roc_auc_score
from torch import Tensor, nn


class PlainClam(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.embed = nn.Sequential(nn.Linear(width, 512), nn.ReLU(), nn.Dropout(0.25))
        self.value = nn.Sequential(nn.Linear(512, 256), nn.Tanh(), nn.Dropout(0.25))
        self.gate = nn.Sequential(nn.Linear(512, 256), nn.Sigmoid(), nn.Dropout(0.25))
        self.attend, self.classify = nn.Linear(256, 1), nn.Linear(512, 2)
        self.heads = nn.ModuleList(nn.Linear(512, 2) for _ in range(2))

    def forward(self, bag: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        hidden = self.embed(bag)
        attention = self.attend(self.value(hidden) * self.gate(hidden))[:, 0].softmax(0)
        return self.classify(attention @ hidden), hidden, attention

    def loss(self, bag: Tensor, label: int) -> Tensor:
        logits, hidden, attention = self(bag)
        scores = self.heads[label](hidden[torch.cat([attention.topk(8).indices, (-attention).topk(8).indices])])
        truth = nn.functional.one_hot((torch.arange(16, device=bag.device) < 8).long())
        of_tiles = ((scores + 1 - truth).logsumexp(1) - (scores * truth).sum(1)).mean()
        return 0.7 * -logits.log_softmax(0)[label] + 0.3 * of_tiles


def cross_validate(paths: Sequence[Path], labels: np.ndarray, folds: Sequence, epochs: int, device: str) -> float:
    """The mean test AUC over (train, val, test) folds of two classes."""

    def load(number: int) -> Tensor:
        with h5py.File(paths[number]) as file:
            return torch.from_numpy(file["features"][:]).to(device)

    @torch.no_grad()
    def predict(model: PlainClam, bags: np.ndarray) -> np.ndarray:
        return torch.stack([model.eval()(load(number))[0] for number in bags]).log_softmax(1).cpu().numpy()

    torch.manual_seed(0)
    rng, areas = np.random.default_rng(0), []
    for train, val, test in folds:
        model, lowest = PlainClam(load(0).shape[1]).to(device), np.inf
        optimiser = torch.optim.Adam(model.parameters(), 2e-4, weight_decay=1e-5)
        weights = 1 / np.bincount(labels[train])[labels[train]]
        for _ in range(epochs):
            for number in rng.choice(train, len(train), p=weights / weights.sum()):
                optimiser.zero_grad()
                model.train().loss(load(number), int(labels[number])).backward()
                optimiser.step()
            if (loss := -predict(model, val)[np.arange(len(val)), labels[val]].mean()) < lowest:
                lowest, best = loss, copy.deepcopy(model)
        found = predict(best, test)
        areas.append(roc_auc_score(labels[test], found[:, 1] - found[:, 0]))
    return float(np.mean(areas))

"""Plain CLAM for survival and for measured values, and scored on a new cohort. It gives one score, and no report."""

from pathlib import Path

import numpy as np
import torch
from sklearn.metrics import r2_score, roc_auc_score
from sklearn.model_selection import KFold, train_test_split
from torch import Tensor, nn

from benchmarks.commands.peer_probes import column_of, labels_of, predict
from benchmarks.commands.peers import feature_files, read
from benchmarks.plain_clam import PlainClam

INTERVALS = 4  # of time, each with a hazard of its own


def mil(given: Path, out: Path, folds: int, epochs: int, target: str) -> None:
    """One bag a step, on the squared error or on the likelihood of discrete hazards, with a validation loss."""
    paths, table = feature_files(given), given / f"{target}.csv"
    is_survival = target == "survival"
    values = np.array(column_of(table, "time" if is_survival else "label"), np.float32)
    if is_survival:
        events = np.array(column_of(table, "event"), int)
        intervals = np.digitize(values, np.quantile(values, np.arange(1, INTERVALS) / INTERVALS))
    else:
        values = (values - values.mean()) / values.std()

    def output(bag: int) -> Tensor:
        return model(torch.from_numpy(read(paths[bag])))[0]

    def loss(bag: int) -> Tensor:
        if not is_survival:
            return (output(bag)[0] - float(values[bag])) ** 2
        logits = output(bag)[: intervals[bag] + 1]
        ended = torch.zeros_like(logits)
        ended[-1] = int(events[bag])
        return nn.functional.binary_cross_entropy_with_logits(logits, ended, reduction="sum")

    answers = np.zeros(len(paths))
    for rest, test in KFold(folds).split(paths):
        train, val = train_test_split(rest, test_size=max(2, len(rest) // 10))
        model = PlainClam(read(paths[0]).shape[1])
        model.classify = nn.Linear(model.classify.in_features, INTERVALS if is_survival else 1)
        optimiser = torch.optim.Adam(model.parameters(), 2e-4, weight_decay=1e-5)
        for _ in range(epochs):
            model.train()
            for bag in np.random.permutation(train):
                optimiser.zero_grad()
                loss(bag).backward()
                optimiser.step()
            model.eval()
            with torch.no_grad():
                print(sum(map(loss, val)))
        with torch.no_grad():
            answers[test] = [output(bag).sum().item() for bag in test]
    if is_survival:
        comparable = (values[:, None] < values) & (events[:, None] == 1)
        print((answers[:, None] > answers)[comparable].mean())
    else:
        print(r2_score(values, answers))


def predict_labels(given: Path, out: Path) -> None:
    print(roc_auc_score(labels_of(given), predict(given, out)[:, 1]))

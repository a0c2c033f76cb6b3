"""One RBF support vector machine: libsvm on a kernel that NumPy or torch computes, or cuML."""

import numpy as np

from slidewise.kernels.arrays import Array, as_type, lengths, library, on_device, on_host, products, split
from slidewise.probes.solvers.moments import moments

MAX_TRAIN_ROWS = {"libsvm": 20_000, "cuml": 200_000}  # libsvm's kernel then takes 3.2 GB
BLOCK_ROWS = 1024
CENTRING_ROWS = 256


def fit_predict(
    train: Array, labels: np.ndarray, test: Array, classes: int, c: float, cuml: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """Each test row's class by one-against-one votes, and its (classes,) scores. Gamma is scikit-learn's `scale`."""
    centre = np.median(on_host(train[:: max(1, len(train) // CENTRING_ROWS)]), axis=0)  # keeps float32 exact
    train = train - on_device(centre, train.device)
    test = test - on_device(centre, test.device)
    members = on_device(np.ones((1, len(train)), bool), train.device)
    mean, scale = (as_type(each, "float32") for each in moments(train, members))
    for rows in (train, test):
        rows -= mean
        rows *= scale
    gamma = 1 / max(1, int((scale != 0).sum()))
    if cuml:
        from slidewise.probes.solvers import rapids

        model = rapids.svc(c, gamma).fit(on_host(train), labels)
        decisions = np.asarray(model.decision_function(on_host(test)))
    else:
        from sklearn.svm import SVC

        model = SVC(C=c, kernel="precomputed").fit(_kernel(train, train, gamma), labels)
        decisions = np.concatenate([model.decision_function(_kernel(b, train, gamma)) for b in split(test, BLOCK_ROWS)])

    seen = np.unique(labels)
    if len(seen) == 2:
        decisions = decisions.reshape(-1, 1) * [-1, 1]
    votes = decisions if len(seen) == 2 else decisions.round()  # a decision is votes, and under a third of confidence
    scores = np.full((len(test), classes), decisions.min() - 1)
    scores[:, seen] = decisions
    return seen[votes.argmax(1)], scores


def _kernel(rows: Array, train: Array, gamma: float) -> np.ndarray:
    kernel = np.empty((len(rows), len(train)))
    squares = lengths(train) ** 2
    for block, out in zip(split(rows, BLOCK_ROWS), split(kernel, BLOCK_ROWS), strict=True):
        distances = products(block, train)
        distances *= -2
        distances += squares
        distances += lengths(block)[:, None] ** 2
        out[:] = on_host(library(rows).exp(-gamma * distances.clip(0)))
    return kernel

"""scikit-learn, FAISS and plain CLAM on a store's files. They give a score or two, with no intervals or report."""

import csv
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.commands.peers import feature_files, read


def column_of(table: Path, name: str) -> list[str]:
    return [row[name] for row in csv.DictReader(table.read_text().splitlines())]


def labels_of(given: Path, name: str = "label") -> np.ndarray:
    return np.unique(column_of(given / "labels.csv", name), return_inverse=True)[1]


def tiles(given: Path) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Features, classes and patients."""
    slides = [read(path) for path in feature_files(given)]
    return np.concatenate(slides), labels_of(given), np.repeat(range(len(slides)), list(map(len, slides)))


def cross_validate(given: Path, model: Any, splits: Any, targets: np.ndarray | None = None) -> None:
    from sklearn.model_selection import cross_val_score
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    features, labels, patients = tiles(given)
    labels = labels if targets is None else targets
    print(cross_val_score(make_pipeline(StandardScaler(), model), features, labels, groups=patients, cv=splits))


def linear(given: Path, out: Path, fractions: list[float], draws: int) -> None:
    """At its default tolerance, a hundred times looser than ours."""
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import GroupShuffleSplit

    for share in fractions:
        splits = GroupShuffleSplit(draws, train_size=share, random_state=0)
        cross_validate(given, LogisticRegression(max_iter=3000), splits)
    features, labels, _ = tiles(given)  # the model to keep, as the command saves one
    LogisticRegression(max_iter=3000).fit((features - features.mean(0)) / (features.std(0) + 1e-6), labels)


def svm(given: Path, out: Path, folds: int) -> None:
    from sklearn.model_selection import StratifiedGroupKFold
    from sklearn.svm import SVC

    cross_validate(given, SVC(), StratifiedGroupKFold(folds))


def nearest_of_others(features: np.ndarray, patients: np.ndarray, k: int) -> np.ndarray:
    """It asks for enough neighbours to leave out the query's patient. The features are scaled in place."""
    import faiss

    faiss.normalize_L2(features)
    found = faiss.knn(features, features, k + int(np.bincount(patients).max()), faiss.METRIC_INNER_PRODUCT)[1]
    others = np.argsort(patients[found] == patients[:, None], 1, stable=True)[:, :k]
    return np.take_along_axis(found, others, 1)


def retrieval(given: Path, out: Path, k: int = 5) -> None:
    features, labels, patients = tiles(given)
    print((labels[nearest_of_others(features, patients, k)] == labels[:, None]).any(1).mean())


def slide_retrieval(given: Path, out: Path, level: str, k: int = 5) -> None:
    means, labels = np.stack([read(path).mean(0) for path in feature_files(given)]), labels_of(given)
    means /= np.linalg.norm(means, axis=1, keepdims=True)
    nearest = np.argsort(-means @ means.T, axis=1)[:, 1 : k + 1]
    print((labels[nearest] == labels[:, None]).any(1).mean())


def robustness(given: Path, out: Path, k: int = 20, folds: int = 5) -> None:
    """The index, and a linear probe of the site, on all tiles: it does not balance them."""
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import StratifiedGroupKFold

    (features, labels, patients), sites = tiles(given), labels_of(given, "site")
    nearest = nearest_of_others(features, patients, k)
    same_class, same_site = labels[nearest] == labels[:, None], sites[nearest] == sites[:, None]
    print((same_class & ~same_site).sum() / (same_class != same_site).sum())
    cross_validate(given, LogisticRegression(max_iter=3000), StratifiedGroupKFold(folds), sites)


def tsne(given: Path, out: Path, points: int) -> None:
    from matplotlib.figure import Figure
    from sklearn.manifold import TSNE
    from sklearn.preprocessing import normalize

    features, labels, _ = tiles(given)
    layout = TSNE(perplexity=50, max_iter=750, init="random", n_jobs=-1).fit_transform(normalize(features[:points]))
    (figure := Figure()).subplots().scatter(*layout.T, c=labels[:points])
    figure.savefig(out.with_suffix(".png"))


def mil(given: Path, out: Path, folds: int, epochs: int) -> None:
    from sklearn.model_selection import StratifiedKFold, train_test_split

    from benchmarks import plain_clam

    labels, drawn = labels_of(given), []
    for rest, test in StratifiedKFold(folds).split(labels, labels):
        drawn.append((*train_test_split(rest, test_size=max(2, len(rest) // 10), stratify=labels[rest]), test))
    print(plain_clam.cross_validate(feature_files(given), labels, drawn, epochs, "cpu"))


def write_map(path: Path, out: Path, values: np.ndarray) -> None:
    """A table of the tiles' (N, columns) values, and a picture of the first column with one pixel a tile."""
    from PIL import Image

    coords = read(path, "coords")
    np.savetxt(out / f"{path.stem}.csv", np.c_[coords, values], "%g", ",")
    grid = np.zeros(coords.max(0) // 256 + 1, np.uint8)
    grid[*(coords // 256).T] = 255 * values[:, 0] / values[:, 0].max()
    Image.fromarray(grid.T).save(out / f"{path.stem}.png")


def predict(given: Path, out: Path, folds: int = 3) -> np.ndarray:
    """Each bag's probabilities, and a table and a small picture of its attention."""
    import torch

    from benchmarks.plain_clam import PlainClam

    out.mkdir()
    paths, probabilities = feature_files(given), []
    models = [PlainClam(read(paths[0]).shape[1]).eval() for _ in range(folds)]
    for path in paths:
        bag = torch.from_numpy(read(path))
        with torch.inference_mode():
            logits, _, attention = (torch.stack(each) for each in zip(*(model(bag) for model in models), strict=True))
        probabilities.append(logits.softmax(1).mean(0).tolist())
        print(path.stem, probabilities[-1])
        write_map(path, out, attention.mean(0).numpy()[:, None])
    return np.array(probabilities)


def predict_tiles(given: Path, out: Path) -> None:
    out.mkdir()
    paths = feature_files(given)
    weights = np.random.default_rng(0).normal(0, 0.01, (read(paths[0]).shape[1], 2)).astype(np.float32)
    for path in paths:
        odds = np.exp(read(path) @ weights)
        write_map(path, out, odds / odds.sum(1, keepdims=True))


def index(given: Path, out: Path) -> None:
    """IVFPQ with as much training as ours, as in `benchmarks.searching`. It measures no recall."""
    import faiss

    faiss.normalize_L2(rows := tiles(given)[0])
    lists = round(1.5 * len(rows) ** 0.5)
    ivf = faiss.index_factory(rows.shape[1], f"IVF{lists},PQ{rows.shape[1] // 16}np")
    ivf.pq.cp.niter, ivf.pq.cp.max_points_per_centroid, ivf.cp.min_points_per_centroid = 10, 64, 1
    ivf.pq.cp.min_points_per_centroid = 1
    ivf.train(rows[np.random.default_rng(0).choice(len(rows), min(len(rows), 32 * lists), replace=False)])
    ivf.pq.sync_transposed_centroids()
    ivf.add(rows)
    faiss.write_index(ivf, str(out))


def search(given: Path, out: Path) -> None:
    """From opening the index. The hits are row numbers, by their compressed scores."""
    import faiss

    ivf = faiss.read_index(str(given / "peer.faiss"))
    ivf.nprobe = 16
    faiss.normalize_L2(query := read(feature_files(given)[0])[:1])
    print(ivf.search(query, 10))


def search_slides(given: Path, out: Path) -> None:
    """From a file of the slides' mean features."""
    means = np.load(given / "peer-means.npy")
    print(np.argsort(-(means @ means[0]) / np.linalg.norm(means, axis=1))[1:11])

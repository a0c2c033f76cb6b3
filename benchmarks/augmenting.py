"""Time SimCLR's views beside lightly's, and from slides beside patch files: `python -m benchmarks.augmenting`.

Everything runs on one core. A rate is of whole epochs, from the page cache, with each tile giving a pair of views.
"""

import argparse
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from benchmarks.harness import Bench
from slidewise.engine.training.data.augmenters import choose_augmenter
from slidewise.engine.training.data.corpus import Corpus, open_corpus
from slidewise.engine.training.data.draws import NUMBERS, draw
from slidewise.engine.training.data.feed import Feed
from slidewise.engine.training.data.recipes import plain, recipe

SIZE, BATCH, TILE = 224, 64, 256
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
CPU = torch.device("cpu")
VIEWS = recipe("A", SIZE)
COPIES = 4
SLIDES = {"20x, JPEG YCbCr": (0.5, "jpeg-ycbcr"), "20x, JPEG RGB": (0.5, "jpeg-rgb")}
SLIDES |= {"40x, JPEG YCbCr": (0.25, "jpeg-ycbcr"), "40x, JPEG RGB": (0.25, "jpeg-rgb")}


def rate(work: Callable[[], int]) -> float:
    began = time.perf_counter()
    return work() / (time.perf_counter() - began)


def line(name: str, pairs: float, remark: str = "") -> None:
    print(f"  {name:<52}{pairs:>8,.0f} pairs/s  {remark}", flush=True)


def feed_rate(corpus: Corpus, device: torch.device = CPU, **options: object) -> float:
    with Feed(corpus, VIEWS, mean=MEAN, std=STD, batch=BATCH, seed=0, device=device, **options) as feed:
        return rate(lambda: sum(len(batch.ids) for batch in feed.batches(0)))


def export(corpus: Corpus, folder: Path) -> list[Path]:
    """The same tiles as patch files, in the usual format that is quickest to decode: JPEG with halved chroma."""
    folder.mkdir(exist_ok=True)
    with Feed(corpus, [plain(TILE)], mean=[0] * 3, std=[1 / 255] * 3, batch=BATCH, seed=0, device=CPU) as feed:
        for batch in feed.batches(0):
            for tile, pixels in zip(batch.ids, batch.views[0].round().byte().permute(0, 2, 3, 1), strict=True):
                Image.fromarray(pixels.numpy()).save(folder / f"{tile}.jpg", quality=90)
    return sorted(folder.iterdir())


def beside_lightly(files: list[Path], from_files: float) -> None:
    from lightly.data import LightlyDataset
    from lightly.transforms import SimCLRTransform

    transform = SimCLRTransform(input_size=SIZE)
    images = [Image.open(path).convert("RGB") for path in files[: 4 * BATCH]]
    transform(images[0])
    theirs = rate(lambda: sum(bool(transform(image)) for image in images))
    line("lightly's SimCLRTransform, tiles in memory", theirs)

    augmenter = choose_augmenter("torch", VIEWS, MEAN, STD, torch.float32, CPU, BATCH)[0]
    tiles, rng = np.stack(images), np.random.default_rng(0)

    def ours() -> int:
        for start in [*range(0, len(tiles), BATCH)] * 16:
            for view in VIEWS:
                table = draw(view, np.full((BATCH, 2), TILE), rng.random((BATCH, NUMBERS)))
                augmenter.make(tiles[start : start + BATCH], table, view)
        return 16 * len(tiles)

    line("Slidewise, tiles in memory", pairs := rate(ours), f"{pairs / theirs:.1f}x")
    dataset = torch.utils.data.Subset(LightlyDataset(str(files[0].parent), transform), range(len(images)))
    theirs = rate(lambda: sum(len(views[0]) for views, _, _ in torch.utils.data.DataLoader(dataset, BATCH)))
    line("lightly's dataset in a DataLoader, patch files", theirs)
    line("Slidewise's Feed, patch files", from_files, f"{from_files / theirs:.1f}x")


def on_the_cpu(bench: Bench, corpora: dict[str, Corpus], rounds: int) -> None:
    folder = bench.folder / "patches"
    files = sorted(folder.iterdir()) if folder.exists() else export(next(iter(corpora.values())), folder)
    corpora = {"patch files": open_corpus(folder), **corpora}
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    torch.set_num_threads(1)
    with Feed(corpora["patch files"], VIEWS, mean=MEAN, std=STD, batch=BATCH, seed=0, device=CPU) as warm_up:
        next(warm_up.batches(0))
    rates = np.median([[feed_rate(corpus) for corpus in corpora.values()] for _ in range(rounds)], axis=0)
    for (name, corpus), pairs in zip(corpora.items(), rates, strict=True):
        line(f"Feed, {name} ({len(corpus):,} tiles)", pairs, f"{pairs / rates[0]:.0%}")
    beside_lightly(files, rates[0])


def on_the_gpu(corpora: dict[str, Corpus]) -> None:
    """With all cores. The decoder and DALI are tried, and the kernels compiled, before the clock starts."""
    for name, corpus in corpora.items():
        for augment, decoder in [("dali", "auto"), ("torch", "auto"), ("dali", "cpu")]:
            pairs = feed_rate(corpus, torch.device("cuda"), augment=augment, decoder=decoder)
            line(f"{name}, augment {augment}, decoder {decoder}", pairs)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.augmenting", description=__doc__)
    parser.add_argument("--tissue", type=Path, help="fill the slides with the middle of this one, not synthetic tissue")
    parser.add_argument("--tiles", type=int, default=2500, help="room on each 20x slide; a 40x one has a quarter")
    parser.add_argument("--rounds", type=int, default=3, help="epochs of each, of which the median is shown")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--keep", type=Path, help="a folder that keeps the slides and patches for the next run")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        bench = Bench(options.keep or Path(temporary), options.device, options.tissue)
        bench.folder.mkdir(exist_ok=True)
        corpora = {
            name: open_corpus(bench.slides(int(options.tiles * (2 * mpp) ** 2), mpp, codec, COPIES), cache=bench.folder)
            for name, (mpp, codec) in SLIDES.items()
        }
        if options.device == "cuda":
            on_the_gpu(corpora)
        else:
            on_the_cpu(bench, corpora, options.rounds)


if __name__ == "__main__":
    main()

"""Time SimCLR's views beside lightly's, and from slides beside patch files: `python -m benchmarks.augmenting`.

Everything runs on one core. A rate is of whole epochs, from the page cache, with each tile giving a pair of views.
"""

import argparse
import os
import tempfile
import time
from collections.abc import Callable
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from benchmarks.harness import Bench
from slidewise.engine.core.allocator import allow_memory_recycling, recycled_memory
from slidewise.engine.training.data.augmenters import choose_augmenter
from slidewise.engine.training.data.corpus import Corpus, open_corpus
from slidewise.engine.training.data.draws import NUMBERS, draw
from slidewise.engine.training.data.feed import Feed
from slidewise.engine.training.data.recipes import plain, recipe

SIZE, BATCH, TILE = 224, 64, 256
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
CPU = torch.device("cpu")
VIEWS = recipe("simclr", SIZE)
COPIES, PATCHES = 4, 4096
SCALES = {"20x slides": 0.5, "40x slides": 0.25}
CODECS = {"jpeg-ycbcr": {"quality": 80}, "jpeg-rgb": {"quality": 75, "keep_rgb": True, "subsampling": 0}}


def rate(work: Callable[[], int]) -> float:
    began = time.perf_counter()
    return work() / (time.perf_counter() - began)


def line(name: str, pairs: float, remark: str = "") -> None:
    print(f"  {name:<52}{pairs:>8,.0f} pairs/s  {remark}", flush=True)


def feed_rate(corpus: Corpus, device: torch.device = CPU, **options: object) -> float:
    with Feed(corpus, VIEWS, mean=MEAN, std=STD, batch=BATCH, seed=0, device=device, **options) as feed:
        return rate(lambda: sum(len(batch.ids) for batch in feed.batches(0)))


def export(corpus: Corpus, folder: Path, codec: str) -> Path:
    """The same tiles as patch files, encoded as the slides are."""
    if not folder.exists():
        folder.mkdir()
        with Feed(corpus, [plain(TILE)], mean=[0] * 3, std=[1 / 255] * 3, batch=BATCH, seed=0, device=CPU) as feed:
            for batch in islice(feed.batches(0), PATCHES // BATCH):
                for tile, pixels in zip(batch.ids, batch.views[0].round().byte().permute(0, 2, 3, 1), strict=True):
                    Image.fromarray(pixels.numpy()).save(folder / f"{tile}.jpg", **CODECS[codec])
    return folder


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


def on_the_cpu(bench: Bench, slides: dict[tuple[str, str], Corpus], rounds: int) -> None:
    folders = {codec: export(slides["20x slides", codec], bench.folder / codec, codec) for codec in CODECS}
    corpora = {("patch files", codec): open_corpus(folder) for codec, folder in folders.items()} | slides
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    torch.set_num_threads(1)
    allow_memory_recycling()
    with recycled_memory():  # as in training, and for lightly too
        feed_rate(next(iter(corpora.values())))
        medians = np.median([[feed_rate(corpus) for corpus in corpora.values()] for _ in range(rounds)], axis=0)
        rates = dict(zip(corpora, medians, strict=True))
        for (kind, codec), pairs in rates.items():
            shares = (f"{pairs / rates['patch files', other]:.0%} of {other} patches" for other in CODECS)
            line(f"Feed, {kind}, {codec} ({len(corpora[kind, codec]):,} tiles)", pairs, ", ".join(shares))
        beside_lightly(sorted(folders["jpeg-ycbcr"].iterdir()), rates["patch files", "jpeg-ycbcr"])


def on_the_gpu(corpora: dict[tuple[str, str], Corpus]) -> None:
    """With all cores. The decoder and DALI are tried, and the kernels compiled, before the clock starts."""
    for (kind, codec), corpus in corpora.items():
        for augment, decoder in [("dali", "auto"), ("torch", "auto"), ("dali", "cpu")]:
            pairs = feed_rate(corpus, torch.device("cuda"), augment=augment, decoder=decoder)
            line(f"{kind}, {codec}: {augment}, {decoder} decoder", pairs)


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
            (kind, codec): open_corpus(
                bench.slides(int(options.tiles * (2 * mpp) ** 2), mpp, codec, COPIES), cache=bench.folder
            )
            for kind, mpp in SCALES.items()
            for codec in CODECS
        }
        if options.device == "cuda":
            on_the_gpu(corpora)
        else:
            on_the_cpu(bench, corpora, options.rounds)


if __name__ == "__main__":
    main()

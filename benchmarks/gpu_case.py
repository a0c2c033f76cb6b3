"""What the steps of `gpu_embedding` share: their sizes, their files, and slides with enough tiles."""

import json
import math
from dataclasses import dataclass
from pathlib import Path

from benchmarks import contenders
from benchmarks.embedding import CTRANSPATH, MPP, RESNET, VIT_L
from benchmarks.harness import Bench
from benchmarks.schedule import record, skip

KINDS = ("20x jpeg-rgb", "40x jpeg-rgb", "20x jpeg-ycbcr", "20x jpeg2000")
APERIO = "CMU-1-Small-Region.svs"
APERIO_JPEG2000 = "tcga-cr-7395-01a-01-ts1.svs"
WEIGHTS = "resnet18.safetensors"
TINY = "timm:test_resnet@random"


@dataclass(frozen=True)
class Sizes:
    tiles: int  # at least, over all the slides of a kind
    slide_tiles: int  # the room on each slide
    small_tiles: int  # and on those for checks and warming up
    baseline_batches: tuple[int, ...]
    pipelined: tuple[int, int]  # batches, and tiles in each
    timed_s: float  # for each stage alone
    encoders: dict[str, str]


FULL = Sizes(
    50_000, 8000, 256, (32, 64, 256), (200, 32), 0.7, {"ResNet-50": RESNET, "CTransPath": CTRANSPATH, "ViT-L": VIT_L}
)
REHEARSAL = Sizes(
    20, 16, 9, (2, 4), (3, 1), 0.05, {"ResNet-50": TINY, "CTransPath": TINY, "ViT-L": "timm:test_vit@random"}
)


@dataclass(frozen=True)
class Slides:
    paths: list[str]
    small: str
    store: str  # holds the first slide's tiles, for the baseline


@dataclass(frozen=True)
class Case:
    folder: str
    device: str
    rehearse: bool
    data: str | None  # a folder with real slides under slides/, and ResNet-18's weights

    @property
    def sizes(self) -> Sizes:
        return REHEARSAL if self.rehearse else FULL

    def real(self, name: str) -> Path | None:
        """One of the real files, if it is there."""
        if self.data and Path(self.data, name).is_file():
            return Path(self.data, name)
        return None

    def bench(self, name: str) -> Bench:
        """In a folder of its own, since steps run side by side."""
        folder = Path(self.folder, name)
        folder.mkdir(exist_ok=True)
        return Bench(folder, self.device, self.real(f"slides/{APERIO}"))

    def slides(self, kind: str) -> Slides:
        listing = Path(self.folder, f"{kind}.json")
        if not listing.exists():
            skip(f"the {kind} slides were not made")
        return Slides(**json.loads(listing.read_text()))


def of_kind(bench: Bench, kind: str, tiles: int, copies: int = 1) -> list[str]:
    power, codec = kind.split()
    return bench.slides(tiles, MPP[power], codec, copies)


def make_slides(kind: str, case: dict) -> None:
    """As many copies as it takes, going by the tiles that the first one really gives."""
    this = Case(**case)
    bench = this.bench(kind)
    sizes = this.sizes
    runs = {kind: of_kind(bench, kind, sizes.slide_tiles)}
    first = contenders.slidewise(TINY, runs, str(bench.folder), device="cpu")[kind]
    if "error" in first:
        raise RuntimeError(first["error"])
    paths = of_kind(bench, kind, sizes.slide_tiles, math.ceil(sizes.tiles / first["tiles"]))
    slides = Slides(paths, of_kind(bench, kind, sizes.small_tiles)[0], first["store"])
    Path(this.folder, f"{kind}.json").write_text(json.dumps(vars(slides)))
    record(
        kind, slides=len(paths), tiles=len(paths) * first["tiles"], tissue="real" if bench.tissue_slide else "synthetic"
    )

"""Every default, stated once for the library and the command line alike."""

import os
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any, Literal, Self

from slidewise.engine.core.quota import cpu_quota
from slidewise.engine.core.validation import check_range, setting, settings_class

DEFAULT_ENCODER = "resnet50"
DEFAULT_MPP = 0.5
DEFAULT_TILE = 256
SCRATCH_GB = 50
MAX_READING_THREADS = 16
MICROSCOPE_MPP = (0.02, 20.0)  # a stated scale outside this range is not taken at its word
UNKNOWN_WEIGHTS = "unknown"  # the `weights_hash` of features that were imported from another tool

# The headings under which --help lists the options.
TILES = "Tiles"
LABELS = "Labels"
SPLIT = "Split"
TRAINING = "Training"
SPEED = "Speed"

Device = Literal["auto", "cpu", "cuda"]
DecoderName = Literal["auto", "cucim", "nvimgcodec", "cpu"]
SearchName = Literal["auto", "faiss", "torch"]
InputKind = Literal["auto", "slides", "patches"]
ExportFormat = Literal["clam", "stamp", "parquet", "slides", "tiles", "anndata"]
FeatureType = Literal["float32", "float16"]
Precision = Literal["auto", "float32", "bfloat16", "int8"]
LOSSY: tuple[Precision, ...] = ("bfloat16", "int8")  # outside the fidelity bound
FAITHFUL: Precision = "float32"  # a store does not tell the other two apart, and calls both this


def usable_cores() -> int:
    """The cores that this job was given, which under Slurm or in a container are fewer than the machine's."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, cpu_quota() or cores)


def reading_threads() -> int:
    """How many threads read slides through one supervised process."""
    return min(usable_cores(), MAX_READING_THREADS)


def keep_libraries_to_quota() -> None:
    """torch, NumPy and Numba start a thread for each core of the host. Call this before they are imported."""
    cores = usable_cores()
    if cores == cpu_quota():
        for name in ("OMP_NUM_THREADS", "NUMBA_NUM_THREADS"):
            os.environ.setdefault(name, str(cores))


@settings_class
class Settings:
    """What decides the stored values. One encoder's folder in a store holds one `Settings`."""

    mpp: float = setting(
        None,
        "Scale of the tiles, in microns per pixel.",
        low=MICROSCOPE_MPP[0],
        high=MICROSCOPE_MPP[1],
        panel=TILES,
        default_text=f"as before in --out, or the encoder's own, or {DEFAULT_MPP}",
        fallback=DEFAULT_MPP,
    )
    tile: int = setting(
        None,
        "Side of a tile, in pixels at the tiles' scale.",
        low=16,
        high=4096,
        panel=TILES,
        default_text=f"as before in --out, or the encoder's own, or {DEFAULT_TILE}",
        fallback=DEFAULT_TILE,
    )
    overlap: int = setting(0, "Pixels that neighbouring tiles share.", low=0, panel=TILES)
    min_tissue: float = setting(
        0.25, "Share of a tile that must be tissue for it to be kept.", low=0, high=1, panel=TILES
    )
    icc: bool = setting(False, "Convert the colours to sRGB through each slide's ICC profile.", panel=TILES)
    dtype: FeatureType = setting("float32", "Number type in which the features are stored.")
    precision: Precision = setting(
        "auto",
        "Precision of the encoder's arithmetic. auto takes 16 bits where that keeps the features of float32, and "
        "checks each slide. bfloat16 and int8 are for a CPU, and lossy: their error is measured and recorded.",
        panel=SPEED,
    )

    def __post_init__(self) -> None:
        check_range("overlap", self.overlap, 0, self.tile - 1)

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> Self:
        """The settings that made a feature file, from its `provenance["settings"]`."""
        return cls(**{field.name: stored[field.name] for field in fields(cls) if field.name in stored})


@settings_class
class Runtime:
    """What decides how fast the values are computed, and is no part of a store's identity."""

    device: Device = setting("auto", "Device that runs the encoder. auto takes every GPU there is.", panel=SPEED)
    decoder: DecoderName = setting(
        "auto", "Library that decodes the slides. auto takes the fastest that gives the right pixels.", panel=SPEED
    )
    batch: int | None = setting(
        None, "Number of tiles in a batch.", low=1, high=4096, panel=SPEED, default_text="chosen for the device"
    )
    threads: int | None = setting(None, "Number of cores to use.", low=1, high=1024, panel=SPEED, default_text="all")
    compile: bool = setting(True, "Compile the encoder when it runs on a GPU.", panel=SPEED)
    timeout_s: float = setting(
        300.0, "Seconds without progress before a slide counts as hung.", low=1, flags="--timeout"
    )
    scratch: Path | None = setting(
        None,
        "Folder on a fast disk into which slides are fetched ahead. If you give one, slides on a slow disk or a "
        "network mount are copied there too.",
        panel=SPEED,
        metavar="DIR",
        default_text="the system's temporary folder, for URLs only",
    )
    scratch_gb: float | None = setting(
        None,
        "Most gigabytes that the fetched slides may take at any time.",
        low=1e-6,
        panel=SPEED,
        default_text=f"{SCRATCH_GB}, or half of the free space if that is less",
    )

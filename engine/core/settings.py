"""Every default, stated once for the library and the command line alike."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Literal, Self, get_args

from slidewise.engine.core.errors import SlidewiseError

DEFAULT_ENCODER = "resnet50"
MICROSCOPE_MPP = (0.02, 20.0)  # a stated scale outside this range is not taken at its word

Device = Literal["auto", "cpu", "cuda"]
DecoderName = Literal["auto", "cucim", "nvimgcodec", "cpu"]
SearchName = Literal["auto", "faiss", "torch"]
InputKind = Literal["auto", "slides", "patches"]
ExportFormat = Literal["clam", "stamp", "parquet"]
FeatureType = Literal["float32", "float16"]
Precision = Literal["float32", "bfloat16", "int8"]
FAITHFUL: Precision = "float32"  # within the fidelity bound, which a GPU keeps in float16. The others are lossy


def check_range(name: str, value: float | None, low: float, high: float = math.inf) -> None:
    if value is not None and not low <= value <= high:
        allowed = f"at least {low:g}" if high == math.inf else f"between {low:g} and {high:g}"
        raise SlidewiseError(f"{name} must be {allowed}, not {value:g}.")


def check_choice(name: str, value: str, choices: object) -> None:
    if value not in get_args(choices):
        raise SlidewiseError(f"{name} must be one of {', '.join(get_args(choices))}, not {value!r}.")


def make_plain(settings: object, **kinds: type) -> None:
    """Turn fields of a frozen dataclass into Python's own types, since NumPy's cannot be stored as JSON."""
    for name, kind in kinds.items():
        if (value := getattr(settings, name)) is not None:
            if kind is int and value % 1:
                raise SlidewiseError(f"{name} must be a whole number, not {value:g}.")
            object.__setattr__(settings, name, kind(value))


def usable_cores() -> int:
    """The cores that this job was given, which under Slurm are fewer than the machine's."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@dataclass(frozen=True)
class Settings:
    """What decides the stored values. One encoder's folder in a store holds one `Settings`."""

    mpp: float = 0.5
    tile: int = 256  # a tile is a square of `tile * mpp` microns
    overlap: int = 0  # in the same pixels as `tile`
    min_tissue: float = 0.25  # the share of a tile that must be tissue
    icc: bool = False  # convert to sRGB through the file's profile
    dtype: FeatureType = "float32"
    precision: Precision = FAITHFUL  # of the encoder's arithmetic; the lossy ones run on a CPU

    def __post_init__(self) -> None:
        check_range("mpp", self.mpp, *MICROSCOPE_MPP)
        check_range("tile", self.tile, 16, 4096)
        check_range("overlap", self.overlap, 0, self.tile - 1)
        check_range("min_tissue", self.min_tissue, 0, 1)
        check_choice("dtype", self.dtype, FeatureType)
        check_choice("precision", self.precision, Precision)
        make_plain(self, mpp=float, tile=int, overlap=int, min_tissue=float, icc=bool)

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> Self:
        """The settings that made a feature file, from its `provenance["settings"]`."""
        return cls(**{field.name: stored[field.name] for field in fields(cls) if field.name in stored})


@dataclass(frozen=True)
class Runtime:
    """What decides how fast the values are computed, and is no part of a store's identity."""

    device: Device = "auto"
    decoder: DecoderName = "auto"
    batch: int | None = None  # None: chosen for the device
    threads: int | None = None  # None: one for each usable core
    compile: bool = True  # on a GPU
    timeout_s: float = 300.0  # without progress, before a slide counts as hung

    def __post_init__(self) -> None:
        check_choice("device", self.device, Device)
        check_choice("decoder", self.decoder, DecoderName)
        check_range("batch", self.batch, 1, 4096)
        check_range("threads", self.threads, 1, 1024)
        check_range("timeout", self.timeout_s, 1)
        make_plain(self, batch=int, threads=int)
